"""Files written by other engines' converters, against what other implementations made of them."""

import json

import numpy as np
import pytest
import torch

from lanewise import Engine
from lanewise.core.family import tokenizer_of
from lanewise.core.kernels.devices import ops_for
from lanewise.core.text.chat import Chat, Tool
from lanewise.core.weights.source import open_checkpoint
from lanewise.families.deepseek4.kernels import kernels_for, reference
from lanewise.families.deepseek4.kernels.codecs import Codec
from lanewise.families.deepseek4.kernels.interface import Head
from tests.families.deepseek4.files import chains
from tests.support.models import FIXTURES
from tests.support.networks import Pair, tapped
from tests.support.requests import request_for

FOLDER = FIXTURES / "deepseek4"

pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="no fixtures beside the checkout")


def arrays(name):
    return {key: torch.tensor(values) for key, values in np.load(FOLDER / f"{name}.npz").items()}


def assert_close(got, expected):
    torch.testing.assert_close(torch.as_tensor(got), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", ["tiny", "tiny-q2"])
def test_a_target_gives_transformers_logits(name):
    expected = arrays(f"{name}.expected")
    with Engine(FOLDER / f"{name}.gguf", device="cpu", context=320, parallel=1, no_drafts=True) as engine:
        assert_close(engine.logits(expected["tokens"].tolist()), expected["logits"])


def test_the_drafter_gives_llama_cpps_features_logits_drafts_and_confidences():
    expected, pair = arrays("tiny-dspark.expected"), Pair(FOLDER / "tiny.gguf", ops_for("cpu"))
    network, tokens = pair.drafter(FOLDER / "tiny-dspark.gguf"), expected["tokens"].tolist()
    assert_close(network.features(tapped(pair.target, tokens, network.taps)), expected["features"])
    found = [
        chains(network, [expected["features"][:at] for at in some], [tokens[at] for at in some])
        for some in expected["anchor_pos"].split(3)
    ]
    logits, drafts, confidences = map(torch.cat, zip(*found, strict=True))
    assert_close(logits, expected["logits"])
    assert_close(confidences, expected["confidence"])
    assert drafts.tolist() == expected["draft_tokens"].tolist()


@pytest.mark.interpreter
@pytest.mark.parametrize(("name", "codec"), [("kv", Codec(512, 448, bits=8)), ("index", Codec(128, 128, bits=4))])
def test_rounded_entries_hold_exactly_what_ds4_rounds_to(ops, name, codec):
    vectors = arrays("cache_rounding")
    x, expected = vectors[f"{name}_in"].to(ops.device), vectors[f"{name}_out"].double()
    assert torch.equal(reference.stored(x, codec).cpu(), expected)
    expected[:, codec.rounded :] = expected[:, codec.rounded :].to(ops.cache_type)
    entries = kernels_for(ops).turn(x, Head(codec, x.new_zeros(32)), x.new_zeros(len(x), dtype=torch.int32))
    assert torch.equal(reference.unpacked(entries, codec).cpu(), expected)


def test_the_hadamard_transform_is_ds4s():
    vectors = arrays("cache_rounding")
    torch.testing.assert_close(reference.hadamard(vectors["index_in"]).float(), vectors["index_rotated"])


def test_chats_give_the_recorded_prompts_with_tool_results_in_the_order_of_their_calls():
    tokenizer = tokenizer_of(open_checkpoint(str(FOLDER / "tiny.gguf")))
    cases = json.loads((FOLDER / "chat_cases.json").read_text("utf-8"))
    for case in cases:
        tools = [Tool(**tool["function"]) for tool in case["tools"] or ()]
        chat = Chat(case["messages"], tools=tools, thinking=case["thinking"], effort=case["reasoning_effort"])
        expected = case["tokens"]
        assert tokenizer.encode_quoted(case["prompt"]) == expected
        if (
            case["name"] == "tool_results_out_of_order"
        ):  # the template alone leaves them so; DeepSeek's encoder does not
            expected = tokenizer.encode_quoted(case["official_preview_prompt"])
        assert list(request_for(tokenizer, chat).prompt) == expected, case["name"]
    assert len(cases) == 8


def test_the_markup_survives_detokenising_and_only_the_end_of_a_sentence_stops_a_reply():
    tokenizer = tokenizer_of(open_checkpoint(str(FOLDER / "tiny-q2.gguf")))
    text = "<think>a</think><\uff5cDSML\uff5ctool_calls>"
    assert b"".join(tokenizer.pieces[token] for token in tokenizer.encode_quoted(text)).decode() == text
    assert tokenizer.stop_ids == {1}
