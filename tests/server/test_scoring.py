"""Scores, choices and lists of prompts over HTTP, from a tiny model in real lanes."""

import json

import pytest
from jsonschema import validate
from openai import OpenAI

from lanewise.core.options import Options
from lanewise.core.startup.assembly import serving_loop
from lanewise.server.protocols import answers
from tests.support.chat_models import chat_model
from tests.support.operation import BRIEF, CHAT, COMPLETIONS, HELLO, SILENT, post, scripted, serving
from tests.support.scripted_lanes import FAILS_ALONE, eventually

TEXT = "Hello <|im_end|>é中 world"
SAMPLED = {"temperature": 1, "seed": 7, "max_tokens": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def served(tmp_path_factory, device):
    target = str(chat_model(tmp_path_factory.mktemp("model"), "llama"))
    options = Options(target, device=device, context=128, parallel=3, no_drafts=True)
    with serving(serving_loop(options, lambda line: None), queue=8, echoed_tokens=2000) as served:
        yield served


@pytest.fixture(scope="module")
def ask(served):
    def ask(path=COMPLETIONS, **body):
        response = served.client.post(path, json=body)
        assert response.status_code == 200, response.text
        if body.get("stream"):
            *frames, last, _ = response.text.split("\n\n")
            assert last == "data: [DONE]"
            return [json.loads(frame.removeprefix("data: ")) for frame in frames]
        validate(response.json(), answers.CHAT_COMPLETION if path == CHAT else answers.COMPLETION)
        return response.json()

    return ask


def pieces(chunks, index):
    return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


def test_an_echo_has_the_logprobs_that_generating_gave_and_a_null_first(ask):
    (made,) = ask(prompt=[5, 6], logprobs=2, return_token_ids=True, **SAMPLED)["choices"]
    answer = ask(prompt=[[5, 6, *made["token_ids"]]], logprobs=2, echo=True, max_tokens=0)
    (scored,) = answer["choices"]
    for key in ("tokens", "token_logprobs", "top_logprobs"):
        assert scored["logprobs"][key][2:] == made["logprobs"][key]
    assert scored["logprobs"]["token_logprobs"][0] is scored["logprobs"]["top_logprobs"][0] is None
    assert (scored["finish_reason"], answer["usage"]["completion_tokens"]) == ("length", 0)


def test_an_echoed_text_comes_before_its_reply_with_offsets_into_both(ask):
    (plain,) = ask(prompt=TEXT, logprobs=0, **SAMPLED)["choices"]
    (echoed,) = ask(prompt=TEXT, logprobs=0, echo=True, **SAMPLED)["choices"]
    tokens, offsets = echoed["logprobs"]["tokens"], echoed["logprobs"]["text_offset"]
    assert echoed["text"] == TEXT + plain["text"]
    assert offsets[-5:] == [len(TEXT) + offset for offset in plain["logprobs"]["text_offset"]]
    assert [offsets[tokens.index(token)] for token in ("<|im_end|>", " world")] == [6, TEXT.index(" world")]
    (bare,) = ask(prompt=TEXT, echo=True, max_tokens=0)["choices"]
    assert (bare["text"], bare["logprobs"]) == (TEXT, None)


@pytest.mark.parametrize("length", [1, 128])
def test_one_token_and_a_whole_context_can_be_scored(ask, length):
    (choice,) = ask(prompt=[9] * length, logprobs=1, echo=True, max_tokens=0)["choices"]
    assert len(choice["logprobs"]["token_logprobs"]) == length


def test_prompt_logprobs_have_vllms_form_and_their_own_count_of_alternatives(ask):
    answer = ask(prompt=TEXT, prompt_logprobs=1, logprobs=3, echo=True, return_token_ids=True, max_tokens=0)
    (choice,) = answer["choices"]
    ids, (first, *ranked), echoed = choice["prompt_token_ids"], choice["prompt_logprobs"], choice["logprobs"]
    own = [entry[str(token)] for token, entry in zip(ids[1:], ranked, strict=True)]
    assert [(each["logprob"], each["decoded_token"]) for each in own] == [
        *zip(echoed["token_logprobs"], echoed["tokens"], strict=True)
    ][1:]
    for each, entry, top in zip(own, ranked, echoed["top_logprobs"][1:], strict=True):
        assert {other["rank"]: other["logprob"] for other in entry.values()} == {
            each["rank"]: each["logprob"],
            1: max(top.values()),
        }
        assert len(top) == 3 + (each["rank"] > 3)
    assert first is None


def test_a_chat_returns_its_token_ids_and_its_prompts_logprobs_streamed_or_not(served, ask):
    body = HELLO | SAMPLED | {"return_token_ids": True, "prompt_logprobs": 0}
    whole, chunks = ask(CHAT, **body), ask(CHAT, **body, stream=True)
    ids, (choice,) = whole["prompt_token_ids"], whole["choices"]
    assert ids == chunks[0]["prompt_token_ids"] == served.client.post("/tokenize", json=HELLO).json()["tokens"]
    assert whole["prompt_logprobs"] == chunks[0]["prompt_logprobs"]
    assert [[*entry] for entry in whole["prompt_logprobs"][1:]] == [[str(token)] for token in ids[1:]]
    assert [token for piece in pieces(chunks, 0) for token in piece.get("token_ids", ())] == choice["token_ids"]
    assert (chunks[0]["choices"][0]["delta"]["role"], choice["logprobs"]) == ("assistant", None)
    (spelt,) = ask(CHAT, **body, logprobs=True, return_tokens_as_token_ids=True)["choices"]
    assert [each["token"] for each in spelt["logprobs"]["content"]] == [f"token_id:{t}" for t in choice["token_ids"]]


def test_each_choice_of_each_prompt_is_the_reply_of_its_reported_seed_alone(ask):
    prompts, body = ["Read the file", [7, 8, 9]], SAMPLED | {"logprobs": 1, "echo": True, "cache_salt": "choices"}
    answer = ask(prompt=prompts, n=4, **body)
    seeds = [choice["lanewise"]["seed"] for choice in answer["choices"]]
    assert (seeds[0], len(set(seeds)), seeds[4:]) == (7, 4, seeds[:4])
    alone = [ask(prompt=prompts[index // 4], **body | {"seed": seed}) for index, seed in enumerate(seeds)]
    for index, (choice, single) in enumerate(zip(answer["choices"], alone, strict=True)):
        assert choice == single["choices"][0] | {"index": index, "lanewise": choice["lanewise"]}
    read = sum(single["usage"]["prompt_tokens"] for single in alone[::4])
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (read, 40)

    chunks = ask(prompt=prompts, n=4, **body, stream=True, stream_options={"include_usage": True})
    for index, choice in enumerate(answer["choices"]):
        own = pieces(chunks, index)
        assert "".join(piece["text"] for piece in own) == choice["text"]
        logprobs = [value for piece in own[:-1] for value in piece["logprobs"]["token_logprobs"]]
        assert (logprobs, own[-1]["finish_reason"]) == (choice["logprobs"]["token_logprobs"], "length")
    assert chunks[-1]["usage"] == answer["usage"]


def test_the_sdk_reads_a_chats_choices_which_share_one_prefill(served):
    body, earlier = HELLO | {"n": 3, "seed": 1, "temperature": 1}, served.lanes.stats().totals
    with OpenAI(base_url=f"{served.url}/v1", api_key="local") as sdk:
        whole = sdk.chat.completions.create(**body, extra_body={"cache_salt": "sdk"})
        rows = served.lanes.stats().totals.rows - earlier.rows
        with sdk.chat.completions.stream(**body) as stream:
            streamed = stream.until_done().current_completion_snapshot
    contents = [choice.message.content for choice in whole.choices]
    assert ([choice.message.content for choice in streamed.choices], len(set(contents))) == (contents, 3)
    assert rows == whole.usage.prompt_tokens - 1 + whole.usage.completion_tokens


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"n": 9}, "n", "9 replies (prompts times choices), and this server's limit is 8"),
        ({"n_cmpl": 10**18}, "n_cmpl", "limit is 8"),
        ({"prompt": ["a"] * 3, "n": 3}, "prompt", "9 replies"),
        ({"prompt": ["a", 5]}, "prompt[1]", "must be text or a list of token ids"),
        ({"prompt": [[1], []]}, "prompt[1]", "at least one token"),
        ({"prompt": [[1], [1] * 200]}, "prompt[1]", "prompt is too long"),
        ({"prompt": [1] * 100, "prompt_logprobs": 20}, "prompt", "more than 2,000 prompt tokens and alternatives"),
        ({"prompt_logprobs": -1}, "prompt_logprobs", "greater than or equal to 0"),
        ({"n": 2, "best_of": 3}, "best_of", "not supported"),
    ],
)
def test_what_cannot_be_served_is_refused_before_any_of_it_runs(served, body, param, cause):
    earlier = served.lanes.stats().totals
    response = served.client.post(COMPLETIONS, json=BRIEF | body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], served.lanes.stats().totals) == (400, param, earlier)
    assert cause in error["message"]


def test_a_batch_takes_a_place_for_each_reply_but_leaves_others_the_next_free_stream():
    with serving(scripted(parallel=2), queue=6) as served:
        batch = served.connect(post(COMPLETIONS, SILENT | {"prompt": ["a"] * 6}))
        eventually(lambda: len(served.lanes.streams) == 2)
        assert served.metric("open_requests") == 6
        assert served.client.post(COMPLETIONS, json=BRIEF | {"n": 3}).status_code == 429
        assert served.client.post(COMPLETIONS, json=BRIEF | {"n": 2}).status_code == 200
        assert len(served.lanes.requests) == 4  # the batch's others are not ahead of it in the loop's queue
        batch.close()
        eventually(lambda: not served.lanes.streams and served.metric("open_requests") == 0)

        assert served.client.post(COMPLETIONS, json={"prompt": "a", "n": 4, "seed": FAILS_ALONE}).status_code == 500
        eventually(lambda: not served.lanes.streams and served.metric("open_requests") == 0)
