import json
from types import SimpleNamespace

import pytest

from lanewise import Engine
from lanewise.core.messages.controls import make_request
from lanewise.core.messages.request import Sampling
from lanewise.core.text.tokenizer import load_tokenizer
from tests.support.chat_models import CONTROL, chat_backend, chat_model


def sampling(tokenizer, **controls):
    return make_request((1,), {"seed": 0} | controls, tokenizer.sampling_defaults).sampling


@pytest.fixture
def with_config(tmp_path):
    def load(**generation):
        chat_backend(CONTROL, []).save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return load_tokenizer(SimpleNamespace(name="model", dialect="hf", folder=tmp_path, metadata={}))

    return load


def test_a_control_that_is_absent_or_none_has_the_models_default(with_config):
    tokenizer = with_config(temperature=0.6, top_k=20, top_p=0.95, max_new_tokens=5)
    assert sampling(tokenizer, top_k=None, top_p=1.0) == Sampling(0, temperature=0.6, top_k=20, top_p=1.0)


def test_a_model_that_asks_for_no_sampling_is_greedy(with_config):
    assert sampling(with_config(do_sample=False, temperature=0.6)).temperature == 0


def test_a_damaged_default_is_left_out_and_the_others_stay(with_config):
    tokenizer = with_config(temperature="hot", top_k=-1, top_p=float("nan"), min_p=0.1, repetition_penalty=[0])
    assert sampling(tokenizer) == Sampling(0, min_p=0.1)


def test_a_gguf_gives_defaults_under_its_own_names():
    keys = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.tokens": ["a"]}
    keys |= {"general.sampling.temp": 0.5, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.25}
    tokenizer = load_tokenizer(SimpleNamespace(name="model", dialect="gguf", metadata=keys))
    assert sampling(tokenizer) == Sampling(0, temperature=0.5, top_k=20, repetition_penalty=1.25)


def test_tokens_that_the_models_files_suppress_are_never_drawn_unless_a_request_asks(tmp_path):
    def first_token(**controls):
        with Engine(folder, device="cpu", context=64, no_drafts=True) as engine:
            return engine.generate([1, 2, 3], max_tokens=1, ignore_eos=True, **controls).token_ids[0]

    folder = chat_model(tmp_path)
    likeliest = first_token()
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [likeliest, 10**6]}))
    assert first_token() != likeliest
    assert first_token(logit_bias={likeliest: 0}) == likeliest


def test_a_gguf_lists_suppressed_tokens_too():
    keys = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.tokens": ["a", "b"]}
    model = SimpleNamespace(name="model", dialect="gguf", metadata=keys | {"tokenizer.ggml.suppress_tokens": [1]})
    assert load_tokenizer(model).suppressed_ids == {1}
