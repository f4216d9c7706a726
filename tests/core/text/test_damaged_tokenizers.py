"""Whatever is done to a tokenizer's keys or files, it works or is refused in one line."""

import json
import random
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from lanewise.core.errors import LanewiseError, RequestError
from lanewise.core.text.chat import Chat
from lanewise.core.text.grammars.constraints import Constraint
from lanewise.core.text.grammars.enforcement import text_grammar
from lanewise.core.text.grammars.matcher import Matcher
from lanewise.core.text.prompts.prompt import encode_prompt
from lanewise.core.text.tokenizer import load_tokenizer
from tests.core.weights.test_hostile_files import TOKENIZER
from tests.support.files import refused
from tests.support.mutation import CASES, mutated

WORDS = ("a", "b", "ab", "a b", "ab ab", "<s>", "llama", "gpt2", "Precompiled", "Unigram", "WordPiece", 2, 3, 4, 6)
RARER = {
    "tokenizer.ggml.unknown_token_id": 0,
    "tokenizer.ggml.add_space_prefix": True,
    "tokenizer.ggml.remove_extra_whitespaces": True,
    "tokenizer.ggml.precompiled_charsmap": [],
    "tokenizer.ggml.eos_token_ids": [3],
    "tokenizer.ggml.suppress_tokens": [2],
    "general.sampling.temp": 0.5,
}


def sound_files():
    backend = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    backend.add_special_tokens(["<s>"])
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Replace("c", "a")])
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    settings = {"bos_token": "<s>", "eos_token": {"content": "<s>"}}
    return {
        "tokenizer.json": json.loads(backend.to_str()),
        "tokenizer_config.json": settings | {"chat_template": TOKENIZER["tokenizer.chat_template"]},
        "generation_config.json": {"eos_token_id": [3], "temperature": 0.5},
    }


def as_gguf(keys):
    return SimpleNamespace(dialect="gguf", name="model", metadata=keys)


def as_folder(files, folder):
    for old in folder.iterdir():
        old.unlink()
    for name in files.keys() & sound_files().keys():
        (folder / name).write_text(json.dumps(files[name]))
    return SimpleNamespace(dialect="hf", name="model", metadata={}, folder=folder)


def outcome(checkpoint):
    try:
        tokenizer = load_tokenizer(checkpoint)
        for prompt in ("ab c<s>é", Chat([{"role": "user", "content": "ab c<s>é"}])):
            ids = encode_prompt(tokenizer, prompt)
            tokenizer.decode([*ids, *tokenizer.stop_ids])
        tokenizer.warm_up()
    except LanewiseError as error:
        return "refused" if str(error).isprintable() else str(error)
    return "works"


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma4", "t5"])
def test_odd_keys(kind):
    rng, sound = random.Random(0), TOKENIZER | RARER | {"tokenizer.ggml.model": kind}
    assert {outcome(as_gguf(mutated(sound, rng, WORDS))) for _ in range(CASES)} == {"works", "refused"}


def test_odd_files(tmp_path):
    rng, sound = random.Random(0), sound_files()
    assert {outcome(as_folder(mutated(sound, rng, WORDS), tmp_path)) for _ in range(CASES)} == {"works", "refused"}


@pytest.mark.parametrize("length", [1000, 1001, 5000])
def test_a_token_of_any_length_leaves_grammars_working(length):
    keys = TOKENIZER | {"tokenizer.ggml.tokens": ["a", "b", "b" * length, "<s>"], "tokenizer.ggml.merges": []}
    matcher = Matcher(load_tokenizer(as_gguf(keys)), text_grammar(Constraint("regex", "b+", "regex")))
    assert [matcher.allows(token) for token in range(3)] == [False, True, length == 1000]


def test_a_merge_that_makes_no_token_is_named_and_nothing_else_is_printed(capfd):
    with refused(r"the merge \('ab', 'ab'\) makes no token"):
        load_tokenizer(as_gguf(TOKENIZER | {"tokenizer.ggml.merges": ["ab ab"]}))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("file", "key", "value", "cause"),
    [
        ("tokenizer.json", "normalizer", {"type": "Precompiled"}, "precompiled_charsmap"),  # a panic in the library
        ("generation_config.json", "eos_token_id", "3", "eos_token_id is not a whole number"),
    ],
)
def test_a_damaged_file_is_refused_at_load_with_its_cause(tmp_path, file, key, value, cause):
    files = sound_files()
    files[file][key] = value
    with refused(cause):
        load_tokenizer(as_folder(files, tmp_path))


def test_a_missing_unknown_token_refuses_only_the_prompts_that_need_it(tmp_path):
    files = sound_files()
    files["tokenizer.json"]["model"]["unk_token"] = "<unk>"
    tokenizer = load_tokenizer(as_folder(files, tmp_path))
    with pytest.raises(RequestError, match="`<unk>` not found"):
        encode_prompt(tokenizer, "z")
    assert encode_prompt(tokenizer, "ab") == (3, 2)
