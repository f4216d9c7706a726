"""The defaults behind a request's controls, and the controls that decide where a reply ends."""

from dataclasses import replace

import pytest

from lanewise import Engine, RequestError, SetupError
from lanewise.core.family import tokenizer_of
from lanewise.core.messages.controls import FALLBACK_SAMPLING, make_request
from lanewise.core.messages.defaults import Defaults
from lanewise.core.messages.request import Sampling
from lanewise.core.options import Options
from lanewise.core.text.chat import Chat
from lanewise.core.text.prompts.prompt import encode_prompt
from lanewise.core.weights.source import open_checkpoint
from tests.support.chat_forms import tokenizer_for
from tests.support.models import smollm2
from tests.support.scripted_lanes import scripted_client

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
FALLBACK = Sampling(0, **FALLBACK_SAMPLING)


def defaults(**flags):
    return Defaults(Options("model", **flags))


@pytest.mark.parametrize(
    ("model", "flags", "asked", "expected"),
    [
        ({}, {}, {}, FALLBACK),
        ({}, {}, {"top_p": 0.5}, replace(FALLBACK, top_p=0.5)),
        ({}, {"top_k": 5}, {}, replace(FALLBACK, top_k=5)),
        ({"repetition_penalty": 1.1}, {}, {}, replace(FALLBACK, repetition_penalty=1.1)),
        ({}, {}, {"temperature": 1.0}, Sampling(0)),
        ({}, {"temperature": 0.9}, {}, Sampling(0, 0.9)),
        ({"top_k": 64}, {}, {}, Sampling(0, top_k=64)),
        ({"temperature": 0.6, "top_k": 20}, {"temperature": 0.2}, {}, Sampling(0, 0.2, 20)),
        ({"temperature": 0.6}, {"temperature": 0.2, "min_p": 0.1}, {"temperature": 0}, Sampling(0, 0, min_p=0.1)),
        ({"top_k": 20}, {"top_k": 5}, {"top_k": -1}, Sampling(0)),
    ],
)
def test_a_request_comes_before_the_flags_and_those_before_the_model(model, flags, asked, expected):
    assert make_request((1,), defaults(**flags).controls({"seed": 0, **asked}), model).sampling == expected


def test_a_model_that_can_reason_falls_back_on_a_warmer_temperature():
    for form, expected in (("plain", FALLBACK), ("tagged", Sampling(0, 0.6, 20, 0.95))):
        client, _ = scripted_client(tokenizer_for(form))
        with client:
            assert client.prepare(Chat(FRANCE), {"seed": 0}).sampling == expected


def test_minus_one_is_a_random_seed_and_no_limit():
    requests = [make_request((1,), {"seed": -1, "max_tokens": -1}) for _ in range(4)]
    assert len({request.sampling.seed for request in requests}) > 1
    assert requests[0].max_tokens is None


@pytest.mark.parametrize(
    ("flags", "asked", "expected"),
    [
        ({"thinking": False}, {}, (False, None)),
        ({"thinking": False}, {"thinking": True}, (True, None)),
        ({"thinking": False}, {"effort": "low"}, (None, "low")),
        ({"thinking": False}, {"reasoning_budget": 9}, (None, None)),
        ({"thinking": False}, {"variables": {"enable_thinking": True}}, (None, None)),
        ({"reasoning_effort": "low"}, {}, (None, "low")),
        ({"reasoning_effort": "low"}, {"thinking": True}, (True, "low")),
        ({"reasoning_effort": "low"}, {"thinking": False}, (False, None)),
        ({"reasoning_effort": "low"}, {"variables": {"thinking": False}}, (None, None)),
        ({"reasoning_effort": "low"}, {"variables": {"reasoning_effort": "high"}}, (None, None)),
        ({"reasoning_effort": "none"}, {"thinking": True}, (True, None)),
    ],
)
def test_the_flags_for_reasoning_yield_to_a_request(flags, asked, expected):
    chat = defaults(**flags).chat(Chat(FRANCE, **asked))
    assert (chat.thinking, chat.effort) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"top_p": 2}, "--top-p must be a number from 0 to 1"),
        ({"temperature": float("nan")}, "--temperature must be a number"),
        ({"reasoning_effort": "hard"}, "--reasoning-effort must be none, minimal"),
        ({"thinking": False, "reasoning_effort": "low"}, "--no-thinking contradicts --reasoning-effort low"),
        ({"thinking": True, "reasoning_effort": "none"}, "--thinking contradicts"),
    ],
)
def test_a_bad_default_is_refused_before_the_model_is_looked_for(flags, message):
    with pytest.raises(SetupError, match=message):
        Engine("no such model", **flags)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "cannot be read"),
        ("{{ messages }}".encode("utf-16"), "not UTF-8"),
        (b"chatml", "not a Jinja template"),
        (b'{"chat_template": "{{ messages }}"}', "is JSON"),
        (b"{{ messages }}\n{% if %}", "cannot render a question.*line 2"),
    ],
)
def test_a_template_file_that_cannot_be_used_is_refused_at_the_start(tmp_path, data, cause):
    if data:
        (tmp_path / "chat.jinja").write_bytes(data)
    with pytest.raises(SetupError, match=f"--chat-template-file .*{cause}"):
        Engine(smollm2(), chat_template_file=tmp_path / "chat.jinja")


def test_a_template_file_replaces_the_models_however_it_was_saved(tmp_path):
    (tmp_path / "chat.jinja").write_text("Q:\n{{ messages[0].content }}\nA:\n", "utf-8-sig", newline="\r\n")
    template = Options.of_flags(tmp_path / "chat.jinja", target="model").chat_template
    tokenizer = tokenizer_of(open_checkpoint(str(smollm2())), template)
    assert tokenizer.decode(encode_prompt(tokenizer, Chat(FRANCE))) == "Q:\nWhat is the capital of France?\nA:"


@pytest.fixture(scope="module")
def engine(device):
    with Engine(smollm2(), device=device, context=256) as engine:
        yield engine


def test_a_model_without_sampling_keys_answers_the_question_under_the_servers_defaults(device):
    with Engine(smollm2(), device=device, context=256, temperature=None, no_drafts=True) as engine:
        assert all("Paris" in engine.generate(FRANCE, seed=seed, max_tokens=12).text for seed in range(8))


def test_a_stop_token_ends_the_reply_and_is_not_in_its_text(engine):
    paris = engine.generate(FRANCE).token_ids[5]
    reply = engine.generate(FRANCE, stop_token_ids=[paris], ignore_eos=True)
    assert (reply.text, reply.token_ids[-1], reply.finish_reason) == ("The capital of France is", paris, "stop")


def test_nothing_ends_a_reply_before_its_least_length(engine):
    short = engine.generate(FRANCE)
    plain, drafted = (
        engine.generate(FRANCE, min_tokens=20, max_tokens=20, stop="Paris", draft=d) for d in (False, True)
    )
    assert plain.token_ids == drafted.token_ids
    assert (len(plain.token_ids), plain.finish_reason) == (20, "length")
    assert plain.text.startswith(short.text)
    assert short.token_ids[-1] not in plain.token_ids
    assert engine.generate(FRANCE, min_tokens=len(short.token_ids) - 1).token_ids == short.token_ids


@pytest.mark.parametrize(
    "controls",
    [{"min_tokens": 9, "max_tokens": 8}, {"min_tokens": -2}, {"stop_token_ids": [1 << 20]}, {"stop_token_ids": 3}],
)
def test_a_bad_end_is_refused_by_name(engine, controls):
    with pytest.raises(RequestError) as refusal:
        engine.generate(FRANCE, **controls)
    assert refusal.value.field == next(iter(controls))
