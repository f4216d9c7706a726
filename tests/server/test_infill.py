"""`suffix` and `/infill`: the prompts that they make, and their answers."""

import json
import random

import pytest
from jsonschema import validate

from lanewise.core.messages.request import InfillRules
from lanewise.core.text.markup import no_markup
from lanewise.server.protocols.answers import INFILL
from tests.support.chat_models import CONTROL, chat_tokenizer
from tests.support.chat_templates import PLAIN
from tests.support.mutation import CASES, mutated
from tests.support.operation import COMPLETIONS, scripted, serving

MARKS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")
GAP = {"input_prefix": "a\n", "prompt": "b", "input_suffix": "c"}
EDITOR = {
    "input_extra": [{"filename": "x.py", "text": "x\n", "time": 3}],
    "n_indent": 4,
    "top_k": 30,
    "samplers": ["top_k", "top_p", "infill"],
    "t_max_predict_ms": 250,
    "response_fields": ["content", "timings/predicted_n", "tokens_cached", ""],
}


@pytest.fixture(scope="module")
def served():
    with serving(scripted(chat_tokenizer(PLAIN, no_markup, (*MARKS, *CONTROL)))) as served:
        yield served


def test_a_suffix_puts_the_prompt_between_fill_in_tokens_which_the_callers_text_cannot_spell(served):
    served.lanes.say("mid<|fim_prefix|>more")
    body = {"prompt": "a<|fim_middle|>", "suffix": "b"}
    (choice,) = served.client.post(COMPLETIONS, json=body).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("mid", "stop")
    assert served.lanes.prompt == "<|fim_prefix|>a<|fim_middle|><|fim_suffix|>b<|fim_middle|>"
    assert served.lanes.requests[-1].prompt.count(*served.lanes.tokenizer.encode(MARKS[2])) == 1


def test_an_editors_request_is_obeyed_in_every_field(served):
    served.lanes.say("Hello")
    answer = served.client.post("/infill", json=GAP | EDITOR).json()
    assert answer == {"content": "Hello", "timings/predicted_n": 2, "tokens_cached": 0}
    files = "<|repo_name|>project\n<|file_sep|>x.py\nx\n<|file_sep|>file\n"
    assert served.lanes.prompt == files + "<|fim_prefix|>a\nb<|fim_suffix|>c<|fim_middle|>"
    request = served.lanes.requests[-1]
    assert (request.infill, request.sampling.top_k, request.sampling.top_p) == (InfillRules(4, 0.25, True), 30, 0.95)


def test_answers_say_why_they_ended_as_a_list_of_choices_or_a_stream(served):
    served.lanes.say("one", "one two", "one two")
    both = served.client.post("/infill", json=GAP | {"n_cmpl": 2, "stop": " t"}).json()
    validate(both, INFILL)
    ends = [(each["index"], each["content"], each["stop_type"], each["stopping_word"]) for each in both]
    assert ends == [(0, "one", "eos", ""), (1, "one", "word", " t")]
    frames = served.client.post("/infill", json=GAP | {"stream": True}).text.split("\n\n")[:-1]
    *chunks, last = (json.loads(frame.removeprefix("data: ")) for frame in frames)
    assert "".join(chunk["content"] for chunk in chunks if not chunk["stop"]) == "one two"
    assert (last["stop"], last["tokens_evaluated"]) == (True, len(served.lanes.requests[-1].prompt))
    assert served.client.post("/infill", json=GAP | {"n_predict": 0, "samplers": []}).json()["stop_type"] == "limit"


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", GAP | {"samplers": ["xtc"]}, "samplers"),
        ("/infill", GAP | EDITOR | {"repeat_penalty": 1.1}, "repeat_penalty"),
        ("/infill", GAP | EDITOR | {"grammar": 'root ::= "a"'}, "grammar"),
        ("/infill", GAP | EDITOR | {"top_k": 0}, "top_k"),
        ("/infill", GAP | {"input_suffix": "1 " * 200_000}, "prompt"),
        (COMPLETIONS, {"prompt": [1], "suffix": "b"}, "suffix"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b", "echo": True}, "suffix"),
    ],
    ids=lambda value: f"{value!a:.20}",
)
def test_what_cannot_be_obeyed_is_refused_by_name(served, path, body, param):
    response = served.client.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_model_without_fill_in_tokens_says_so(ours):
    assert "needs a model with fill-in tokens" in ours[0].post("/infill", json=GAP).json()["error"]["message"]


RAW = {"prompt": ["a", "b"], "n": 2, "logprobs": 1, "min_tokens": 1, "stop_token_ids": [3], "cache_salt": "a"}
RAW |= {"structured_outputs": {"choice": ["ab"]}, "logit_bias": [[5, False]], "options": {"top_k": 3}}


@pytest.mark.parametrize(("path", "sound"), [("/infill", GAP | EDITOR), (COMPLETIONS, RAW)], ids=["infill", "raw"])
def test_a_damaged_body_is_served_or_refused(served, path, sound):
    rng, statuses = random.Random(0), set()
    words = ["suffix", "grammar", "regex", "json_schema", "guided_json", "format", "n_cmpl", "best_of", "timings/a/b"]
    for _ in range(CASES // 2):
        body = mutated(sound, rng, words) | {"max_tokens": 2, "stream": rng.random() < 0.3}
        response = served.client.post(path, content=json.dumps(body))
        statuses.add(response.status_code)
        assert response.status_code in (200, 400), body
        assert "the server failed" not in response.text, body
    assert statuses == {200, 400}
