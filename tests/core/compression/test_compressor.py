"""What is cut and what never is, under scores that the test chooses. The scorer's tokens are bytes."""

import random

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from lanewise.core.compression.chunks import GAP
from lanewise.core.compression.compressor import Compressor
from lanewise.core.errors import RequestError
from lanewise.core.messages.controls import make_request
from lanewise.core.messages.summary import Scoring
from lanewise.core.text.byte_level import PRE_TOKENIZERS, bpe
from lanewise.core.text.chat import Chat, Tool
from lanewise.families.qwen35.chat import markup
from tests.support.chat_models import chat_tokenizer
from tests.support.chat_templates import TAGGED
from tests.support.requests import request_for

TOKENIZER = chat_tokenizer(TAGGED, markup)
BYTES = bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), [], PRE_TOKENIZERS["qwen35"])
HALVES = "<|im_".rjust(32) + " " * 32 + "start|>".ljust(32)  # a special token, if its middle chunk is dropped


def filler(length, seed=0, letters="abcdefghijklmnopqrstuvwxyz "):
    return "".join(random.Random(seed).choices(letters, k=length)).strip()


def user(content):
    return {"role": "user", "content": content}


def plan(prompt, ratio=0.2, threshold=0, limit=1 << 20, reader=BYTES):
    chat = isinstance(prompt, Chat)
    request = request_for(TOKENIZER, prompt) if chat else make_request(tuple(TOKENIZER.encode(prompt)), {})
    return request, Compressor(Scoring(threshold, ratio, limit, reader.to_str())).plan(TOKENIZER, prompt, request)


def compressed(prompt, prized=None, **settings):
    """The request, what is left of it, and that as text. Scores are random, but high for the prized byte."""
    request, cut = plan(prompt, **settings)
    scores = np.random.default_rng(0).random(len(cut.scorer_tokens), np.float32)
    short = cut.shorten(scores + 100 * (np.array(cut.scorer_tokens) == BYTES.token_to_id(prized or "\x00")))
    assert len(short.prompt) <= cut.longest < len(request.prompt)
    return request, short, TOKENIZER.decode(short.prompt)


def structure(request):
    return [text for token in request.prompt if (text := TOKENIZER.decode([token])) in TOKENIZER.added_tokens]


def test_one_huge_message_keeps_its_ends_and_its_best_in_order():
    text = f"OPENING {filler(20_000)} ##### {filler(20_000, 1)} QUESTION?"
    request, short, left = compressed(Chat([user(text)]), "#", ratio=0.05)
    assert 0.04 < len(short.prompt) / len(request.prompt) < 0.051
    assert "#####" in left
    spans = left.removeprefix("<|im_start|>user\n").partition("<|im_end|>")[0].split(GAP)
    places = [text.index(span) for span in spans]
    assert places == sorted(places)
    assert text.startswith(spans[0])
    assert text.endswith(spans[-1])
    assert short.checkpoints == tuple(
        checkpoint - len(request.prompt) + len(short.prompt) for checkpoint in request.checkpoints
    )
    assert short.sampling == request.sampling


@pytest.mark.parametrize(("repeats", "kept"), [(1, True), (40, False)])
def test_what_the_question_quotes_is_kept_unless_it_is_everywhere(repeats, kept):
    others = "".join(f"{filler(300, seed)}XYZW." for seed in range(1, repeats))
    text = f"{others}{filler(15_000)}XYZW=42{filler(15_000, 99)}{'_' * 96}XYZW?"
    assert ("=42" in compressed(Chat([user(text)]), ratio=0.05)[2]) == kept


def test_system_text_tools_calls_and_the_latest_words_stay_whole():
    system, late, described, argument, question, reasoning = (filler(900, seed) for seed in range(1, 7))
    call = {"id": "1", "function": {"name": "read", "arguments": {"path": argument}}}
    messages = [
        {"role": "system", "content": system * 3},
        user(old := filler(5000, 7)),
        {"role": "assistant", "content": (answer := filler(5000, 8))},
        {"role": "developer", "content": late * 3},
        user(question),
        {"role": "assistant", "content": f"<think>\n{reasoning}\n</think>\n\n", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": (result := filler(9000, 9))},
    ]
    request, short, left = compressed(Chat(messages, tools=[Tool("read", described)]))
    assert all(text in left for text in (system * 3, late * 3, described, argument, question, reasoning, result[-50:]))
    assert not any(text in left for text in (old, answer, result))
    assert structure(short) == structure(request)


def test_a_reply_that_is_continued_stays_whole():
    chat = Chat([user(filler(5000)), {"role": "assistant", "content": (begun := filler(3000, 1))}], continued=True)
    assert compressed(chat)[2].endswith(begun)


def test_no_character_is_split():
    left = compressed(Chat([user(filler(8000, letters="é中😀a"))]))[2]
    assert set(left.partition("\n")[2].partition("<|im_end|>")[0]) == set("é中😀a" + GAP)


@pytest.mark.parametrize("piece", [HALVES, "<|im_end|><think>" * 6], ids=["halves", "whole"])
def test_cutting_makes_no_special_token(piece):
    request, short, _ = compressed(Chat([user(piece * 100)]))
    assert structure(short) == structure(request)


def test_raw_text_keeps_its_markup_and_gains_none():
    system = f"<|im_start|>system\n{filler(2000)}<|im_end|>\n"
    request, short, left = compressed(system + f"<|im_start|>user\n{HALVES * 50}<|im_end|>\n" * 4)
    assert left.startswith(system)
    assert structure(short) == structure(request)
    assert left.count("<|im_start|>user\n") == 4


def test_what_is_short_or_cannot_be_cut_is_left_alone():
    text = filler(3000)
    length = len(plan(text)[0].prompt)
    assert plan(text, threshold=length)[1]
    assert not plan(text, threshold=length + 1)[1]
    assert not plan(text, ratio=1)[1]
    assert not plan("")[1]
    assert not plan(Chat([{"role": "system", "content": text}, user(text[:990])]))[1]


def test_a_prompt_beyond_the_scorers_limit_is_too_long():
    with pytest.raises(RequestError, match="prompt is too long: 3000 tokens > 2999") as caught:
        plan("a" * 3000, limit=2999)
    assert caught.value.code == "context_length_exceeded"


def test_a_prompt_that_the_scorer_cannot_encode_is_refused_with_the_cause():
    reader = Tokenizer(models.BPE({"a": 0}, [], unk_token="<unk>"))
    with pytest.raises(RequestError, match=r"the scorer's tokenizer cannot encode the prompt: .*`<unk>` not found"):
        plan(filler(5000), reader=reader)
    assert plan("a" * 5000, reader=reader)[1].scorer_tokens == (0,) * 5000
