import json
import random
import shutil
from types import SimpleNamespace

import pytest
from tokenizers.pre_tokenizers import ByteLevel

from lanewise.core.errors import ModelError
from lanewise.core.text.prompts.template import render
from lanewise.core.text.tokenizer import load_tokenizer
from tests.support.models import smollm2

TEXTS = [
    "It's 3.14159, or 1234567 in 2024; THEY'LL pay ٣٤ or ½.",
    "def f(x):\n\tif x >= 10_000:\r\n        return {'a': [1,22,333]}  # done  \n\n\n",
    "你好，世界。こんにちは 안녕하세요 १२३ नमस्ते",  # noqa: RUF001
    "café cafe\u0301 👩‍👩‍👧 \u00a0\u2028   7",
    "<|im_start|>user\nhi<|im_end|><|im_end| <|endoftext|>",
    "\ufdd0\ufdd1 <\ufdd0\ufdd1|im_end|> \ufdd0\ufdd2\ufdd0",
]
BYTES = sorted(ByteLevel.alphabet())


def spelled(tokenizer, text):
    return [tokenizer.spelling(token) for token in tokenizer.encode(text)]


def folder_tokenizer(folder, **config):
    return load_tokenizer(SimpleNamespace(name="model", dialect="hf", folder=folder, metadata=config))


@pytest.mark.parametrize("text", TEXTS)
def test_ids_are_those_of_the_hub_tokenizer(tokenizer, hub, text):
    assert tokenizer.encode(text) == hub.encode(text)


def test_ids_are_those_of_the_hub_tokenizer_on_shuffled_text(tokenizer, hub):
    rng, whole = random.Random(0), "".join(TEXTS)
    for _ in range(200):
        text = "".join(whole[start : start + rng.randint(1, 6)] for start in rng.choices(range(len(whole)), k=12))
        assert tokenizer.encode(text) == hub.encode(text)


@pytest.mark.parametrize("text", TEXTS[:4])
def test_pieces_join_to_the_text(tokenizer, text):
    assert b"".join(map(tokenizer.piece, tokenizer.encode(text))) == text.encode()


def test_a_gguf_and_a_folder_have_the_same_pieces_and_stops(from_gguf, from_folder):
    assert from_gguf.pieces == from_folder.pieces
    assert from_gguf.stop_ids == from_folder.stop_ids == {0, 2}


def test_control_padding_and_foreign_ids_have_no_text(qwen35):
    assert [qwen35.piece(token) for token in (348, 380, 384, -1)] == [b""] * 4
    assert qwen35.piece(371) == b"<think>"


def test_a_reply_ends_on_end_of_text_though_the_file_names_only_end_of_turn(qwen35):
    assert {347, 349} <= qwen35.stop_ids


def test_qwen35_composes_accents_first(qwen35):
    assert qwen35.encode("e\u0301") == qwen35.encode("é")


SPLITS = {  # the last two characters are a letter and a combining mark that have no composed form
    "gpt-2": ["1234", ".", "a", "q", "\u0301"],
    "smollm": ["1", "2", "3", "4", ".", "a", "q", "\u0301"],
    "qwen2": ["1", "2", "3", "4", ".a", "q", "\u0301"],
    "qwen35": ["1", "2", "3", "4", ".a", "q\u0301"],
    "llama-bpe": ["123", "4", ".a", "q", "\u0301"],
}


ALIASES = {"smaug-bpe": "llama-bpe", "falcon3": "llama-bpe", "phi-2": "gpt-2", "refact": "smollm", "megrez": "qwen2"}


@pytest.mark.parametrize("pre", [*SPLITS, *ALIASES])
def test_each_pre_tokenizer_splits_one_text_unlike_all_the_others(gguf_tokenizer, pre):
    merges = ["1 2", "12 3", "123 4", ". a", "Ì ģ", "q Ìģ"]  # Ìģ spells the mark's two bytes
    tokens = BYTES + [merge.replace(" ", "") for merge in merges]
    pieces = spelled(gguf_tokenizer(model="gpt2", pre=pre, tokens=tokens, merges=merges), "1234.aq\u0301")
    assert [name for name, split in SPLITS.items() if split == pieces] == [ALIASES.get(pre, pre)]


def test_tekken_splits_words_at_capitals_and_numbers_into_digits(gguf_tokenizer):
    merges = ["a B", "B c", "1 2"]
    tokenizer = gguf_tokenizer(model="gpt2", pre="tekken", tokens=[*BYTES, "aB", "Bc", "12"], merges=merges)
    assert spelled(tokenizer, "aBc12") == ["a", "Bc", "1", "2"]


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-4o", ["a", "B's", " ", "123", "4", " +\n"]),
        ("deepseek-coder", ["aB", "'", "s", " ", "1", "2", "3", "4", " +", "\n"]),
        ("deepseek-llm", ["aB", "'", "s", " ", "1234", " +", "\n"]),
        ("falcon", ["aB", "'", "s", " ", "123", "4", " ", "+", "\n"]),
        (None, ["aB", "'", "s", " ", "123", "4", " ", "+", "\n"]),
    ],
)
def test_other_pre_tokenizers_split_as_llama_cpp_does(gguf_tokenizer, pre, pieces):
    merges = ["a B", "' s", "B 's", "1 2", "12 3", "123 4", "Ġ +", "Ġ+ Ċ"]
    keys = {"tokens": BYTES + [merge.replace(" ", "") for merge in merges], "merges": merges}
    assert spelled(gguf_tokenizer(model="gpt2", **keys | ({"pre": pre} if pre else {})), "aB's 1234 +\n") == pieces


def test_gemma_4_merges_by_its_list_across_spaces_and_falls_back_on_bytes(gguf_tokenizer):
    tokens = ["<bos>", "<0xC3>", "<0xA9>", "▁", "a", "b", "a▁", "▁b"]
    keys = {"tokens": tokens, "token_type": [3, 6, 6, 1, 1, 1, 1, 1], "merges": ["a ▁", "▁ b"], "bos_token_id": 0}
    assert spelled(gguf_tokenizer(model="gemma4", **keys), "a bé") == ["<bos>", "a ", "b", r"\xc3", r"\xa9"]


def test_a_unigram_model_takes_the_tokens_whose_scores_add_up_highest(gguf_tokenizer):
    scores = {"<unk>": 0.0, "▁": -1.0, "a": -1.0, "b": -5.0, "c": -1.0, "ab": -3.0, "bc": -2.0}
    keys = {"unknown_token_id": 0, "add_space_prefix": True, "remove_extra_whitespaces": True}
    tokenizer = gguf_tokenizer(model="t5", tokens=[*scores], scores=[*scores.values()], **keys)
    assert spelled(tokenizer, " abc  a ") == [" ", "a", "bc", " ", "a"]


def test_llama_3_takes_a_known_word_whole_and_gets_one_bos(gguf_tokenizer):
    keys = {"tokens": ["<s>", "ab", "abc", *BYTES], "token_type": [3] + [1] * 258, "merges": ["a b"]}
    tokenizer = gguf_tokenizer(model="gpt2", pre="llama-bpe", bos_token_id=0, **keys)
    assert spelled(tokenizer, "abc") == spelled(tokenizer, "<s>abc") == ["<s>", "abc"]
    assert spelled(gguf_tokenizer(model="gpt2", pre="smaug-bpe", bos_token_id=0, **keys), "abc") == ["abc"]


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(gguf_tokenizer):
    scores = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    tokenizer = gguf_tokenizer(
        model="llama",
        tokens=["<s>", "<0xC3>", "<0xA9>", *scores],
        token_type=[3, 6, 6] + [1] * len(scores),
        scores=[0.0] * 3 + [float(score) for score in scores.values()],
        bos_token_id=0,
    )
    assert spelled(tokenizer, "abc é") == ["<s>", " a", "bc", " ", r"\xc3", r"\xa9"]


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model": "gpt2", "pre": "viking"}, "unknown pre-tokenizer 'viking'"),
        ({"model": "gpt2", "tokens": [*BYTES, ".Ċ"]}, "no pre-tokenizer"),
        ({"model": "bert"}, "tokenizer 'bert'"),
        ({"model": "gpt2", "pre": "qwen2", "merges": ["a zz"]}, "damaged tokenizer"),
    ],
)
def test_a_tokenizer_that_might_give_other_ids_is_refused_by_name(gguf_tokenizer, keys, named):
    with pytest.raises(ModelError, match=named):
        gguf_tokenizer(**{"tokens": BYTES} | keys)


def test_ollamas_list_of_stop_tokens_is_obeyed(gguf_tokenizer):
    tokenizer = gguf_tokenizer(model="gpt2", pre="gpt-2", tokens=BYTES, eos_token_id=2, eos_token_ids=[2, 24, 9999])
    assert tokenizer.stop_ids == {2, 24}


def test_a_model_may_have_no_tokenizer(gguf_tokenizer, tmp_path):
    assert gguf_tokenizer(model="none") is None
    assert folder_tokenizer(tmp_path) is None


def test_a_folder_gives_stops_and_a_template_from_each_of_its_files(tmp_path):
    shutil.copy(smollm2() / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<reponame>"}}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [70, 71]}))
    (tmp_path / "chat_template.jinja").write_text("hello")
    tokenizer = folder_tokenizer(tmp_path, eos_token_id=72)
    assert tokenizer.stop_ids == {0, 2, *tokenizer.encode("<reponame>"), 70, 71, 72}
    assert tokenizer.chat_template == "hello"


def test_a_folder_may_ask_for_a_bos_and_have_another_template_for_tools(tmp_path):
    shutil.copy(smollm2() / "tokenizer.json", tmp_path)
    templates = [{"name": "tool_use", "template": "\n{{ tools }} \n"}, {"name": "default", "template": "plain\n"}]
    settings = {"add_bos_token": True, "bos_token": "<|endoftext|>", "chat_template": templates}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = folder_tokenizer(tmp_path)
    assert tokenizer.encode("") == [0]
    assert [render(tokenizer.chat_template, {"tools": tools}) for tools in ([1], None)] == ["\n[1] ", "plain"]


def test_an_added_token_of_sentencepiece_spells_its_spaces(gguf_tokenizer):
    tokenizer = gguf_tokenizer(model="llama", tokens=["▁", "▁▁"], token_type=[1, 4], scores=[0.0, 0.0])
    assert tokenizer.piece(1) == b"  "


def test_a_truncated_tokenizer_file_is_a_model_error(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes((smollm2() / "tokenizer.json").read_bytes()[:5000])
    with pytest.raises(ModelError, match="damaged tokenizer"):
        folder_tokenizer(tmp_path)


def test_decoding_spells_out_control_tokens_and_mends_half_characters(tokenizer):
    text = "<|im_start|>user\n中 é<|im_end|>"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.decode([tokenizer.pieces.index(b"\xe4"), 10**6]) == "\ufffd"
