"""Images through the three protocols, the engine and `run`, on a tiny model with a tower."""

import json
import random
import threading
from contextlib import contextmanager

import httpx
import pytest
from PIL import Image
from typer.testing import CliRunner

from lanewise import Engine
from lanewise.commands import app
from lanewise.core.client import images
from lanewise.core.images import processor
from lanewise.core.model.vit import VisionTransformer
from lanewise.server.access import Access
from lanewise.server.listener import base_url, listen
from lanewise.server.web import WebServer
from tests.families.qwen35.models import seeing_qwen35
from tests.support.images import asking, file_of, noise, parts, url_of
from tests.support.mutation import CASES, mutated, scrambled

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SCREEN, SLOT = noise(288, 256), "<|image_pad|>"  # of 72 tokens
SHOWN = f"<|vision_start|>{SLOT * 72}<|vision_end|>"
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing_qwen35(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engine(folder, device):
    with Engine(folder, device=device, context=1024, parallel=2, no_drafts=True, thinking=False) as engine:
        yield engine


@pytest.fixture(scope="module")
def client(engine):
    with connected(engine) as client:
        yield client


@contextmanager
def connected(engine, access=None):
    server = WebServer(engine._client, access)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        with httpx.Client(base_url=base_url(listener).removesuffix("/v1"), timeout=120, trust_env=False) as client:
            try:
                yield client
            finally:
                server.should_exit = True
        thread.join()


def prompt_of(engine, messages):
    return engine.tokenizer.decode(engine.tokenizer.encode(messages))


def bodies(url, in_result):
    """One conversation in each protocol."""
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    chat = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url, "detail": "low"}}]
    items = [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": url}]
    blocks = [chat[0], {"type": "image", "source": source if url.startswith("data:") else {"type": "url", "url": url}}]
    if not in_result:
        chat, items, blocks = ([{"role": "user", "content": content}] for content in (chat, items, blocks))
    else:
        go, use = {"role": "user", "content": "Go"}, {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        chat = [go, CALL, {"role": "tool", "tool_call_id": "a", "content": chat}]
        call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
        items = [go, call, {"type": "function_call_output", "call_id": "a", "output": items}]
        result = {"type": "tool_result", "tool_use_id": "a", "content": blocks}
        blocks = [go, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    return {
        CHAT: {"messages": chat, "max_tokens": 6},
        RESPONSES: {"input": items, "max_output_tokens": 6},
        MESSAGES: {"messages": blocks, "max_tokens": 6},
    }


@pytest.mark.parametrize("in_result", [False, True], ids=["message", "result"])
def test_every_protocol_shows_the_model_the_same_image_and_counts_it(engine, client, in_result):
    sent = bodies(url_of(SCREEN), in_result)
    reply = engine.generate(sent[CHAT]["messages"], max_tokens=6, cache=False)
    assert f"See{SHOWN}" in engine.tokenizer.decode(reply.prompt_token_ids)
    chat, response, message = (client.post(route, json=body).raise_for_status().json() for route, body in sent.items())
    texts = (
        chat["choices"][0]["message"]["content"],
        response["output"][-1]["content"][0]["text"],
        message["content"][0]["text"],
    )
    assert texts == (reply.text,) * 3
    counts = [
        chat["usage"]["prompt_tokens"],
        response["usage"]["input_tokens"],
        client.post(f"{MESSAGES}/count_tokens", json=sent[MESSAGES]).json()["input_tokens"],
        client.post("/tokenize", json=sent[CHAT]).json()["count"],
    ]
    assert counts == [len(reply.prompt_token_ids)] * 4


def test_a_computers_screenshot_is_shown_and_never_refused(client):
    def prompt_tokens(**screenshot):
        call = {"type": "computer_call", "call_id": "a", "action": {"type": "screenshot"}}
        result = {
            "type": "computer_call_output",
            "call_id": "a",
            "output": {"type": "computer_screenshot"} | screenshot,
        }
        body = {"input": [{"role": "user", "content": "Go"}, call, result], "max_output_tokens": 1}
        return client.post(RESPONSES, json=body).raise_for_status().json()["usage"]["input_tokens"]

    assert prompt_tokens(image_url=url_of(noise(288, 288))) - prompt_tokens(image_url=url_of(SCREEN)) == 81 - 72
    assert prompt_tokens(file_id="file-1") == prompt_tokens(file_id="file-2")  # a note


@pytest.mark.parametrize("holder", ["document", "document in a result", "mcp_tool_result"])
def test_an_image_among_the_text_of_a_document_or_a_hosted_tools_result_is_shown(client, holder):
    def prompt_tokens(image):
        source = {"type": "base64", "media_type": "image/png", "data": url_of(image).partition(",")[2]}
        held = [{"type": "text", "text": "A chart"}, {"type": "image", "source": source}]
        document = {"type": "document", "source": {"type": "content", "content": held}}
        reply, last = {
            "document": ("Send it", document),
            "document in a result": (
                [{"type": "tool_use", "id": "a", "name": "read", "input": {}}],
                {"type": "tool_result", "tool_use_id": "a", "content": [document]},
            ),
            "mcp_tool_result": ([{"type": "mcp_tool_result", "tool_use_id": "a", "content": held}], "Well?"),
        }[holder]
        turns = zip(("user", "assistant", "user"), ("Go", reply, [last]), strict=True)
        body = {"messages": [{"role": role, "content": content} for role, content in turns]}
        return client.post("/v1/messages/count_tokens", json=body).raise_for_status().json()["input_tokens"]

    assert prompt_tokens(noise(288, 288)) - prompt_tokens(SCREEN) == 81 - 72


def test_ollamas_field_of_images_is_shown(engine, client):
    message = {"role": "user", "content": "See", "images": [url_of(SCREEN).partition(",")[2]] * 2}
    tokens = client.post("/tokenize", json={"messages": [message]}).raise_for_status().json()["tokens"]
    assert f"See{SHOWN}{SHOWN}" in engine.tokenizer.decode(tokens)


def test_the_list_of_models_says_that_this_one_sees(client, served):
    assert client.get("/v1/models").json()["data"][0]["modalities"] == {"vision": True}
    assert served[0].get("/v1/models").json()["data"][0]["modalities"] == {"vision": False}


def test_a_screenshot_that_is_sent_again_is_not_decoded_encoded_or_read_again(engine, monkeypatch):
    history = asking(noise(288, 256, seed=5), "What?")
    first = engine.generate(history, max_tokens=2)
    history += [{"role": "assistant", "content": "A cat."}, {"role": "user", "content": "Sure?"}]
    fresh = engine.generate(history, max_tokens=6, cache=False)
    monkeypatch.setattr(processor, "decode", None)
    monkeypatch.setattr(VisionTransformer, "encode", None)
    again = engine.generate(history, max_tokens=6)
    assert again.cached_tokens > len(first.prompt_token_ids) - 12
    assert again.logprobs == fresh.logprobs


@pytest.mark.parametrize("route", [CHAT, "/tokenize", f"{MESSAGES}/count_tokens"])
def test_a_file_is_known_only_to_its_own_key_and_salt(engine, monkeypatch, route):
    decoded, decode = [], processor.decode
    monkeypatch.setattr(processor, "decode", lambda file: decoded.append(file) or decode(file))
    body = {"messages": asking(noise(9, 9, seed=len(route))), "max_tokens": 1}
    monkeypatch.setattr(engine._client, "close", lambda: None)  # which a server does as it stops
    with connected(engine, Access(["one", "two"])) as client:
        for key, salt, count in [("one", "", 1), ("one", "", 1), ("two", "", 2), ("one", "a", 3), ("one", "a", 3)]:
            client.post(route, json=body | {"cache_salt": salt}, headers={"x-api-key": key}).raise_for_status()
            assert len(decoded) == count


def test_scoring_a_reply_to_an_image_gives_the_logprobs_of_generating_it(engine):
    reply = engine.generate(question := asking(SCREEN, "What?"), max_tokens=6)
    assert engine.score((question, reply.token_ids), cache=False).logprobs == reply.logprobs


def test_a_typed_marker_stays_text(engine):
    typed = f"<|vision_start|>{SLOT}<|vision_end|>"
    tokens, (slot,) = engine.tokenizer.encode(asking(typed, SCREEN, typed)), engine.tokenizer.encode(SLOT)
    assert f"{typed}{SHOWN}{typed}" in engine.tokenizer.decode(tokens)
    assert tokens.count(slot) == 72


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("{own}/health", "is not inline"),
        ("data:image/png;base64,A", "is not valid base64"),
        (url_of(file_of(SCREEN)[:999]), "is damaged"),
        (url_of(noise(402, 2)), "is 402 by 2"),
    ],
    ids=["address", "base64", "cut short", "thin"],
)
def test_a_bad_image_is_refused_in_a_question_and_noted_in_a_history(engine, client, url, cause):
    url = url.replace("{own}", str(client.base_url))
    for route, body in bodies(url, in_result=False).items():
        answer, place = client.post(route, json=body), "input" if route == RESPONSES else "messages"
        assert answer.status_code == 400
        assert f"{place}[0].content[1] holds an image that {cause}" in answer.json()["error"]["message"]
    for route, body in (sent := bodies(url, in_result=True)).items():
        client.post(route, json=body).raise_for_status()
    assert f"[An image was left out here: it {cause}" in prompt_of(engine, sent[CHAT]["messages"])


@pytest.mark.parametrize(("limit", "value"), [("MAX_IMAGES", 8), ("MAX_ALL_PIXELS", 8 * 81)])
def test_a_history_with_too_many_images_keeps_the_newest_and_drops_several_at_a_time(
    engine, client, monkeypatch, limit, value
):
    monkeypatch.setattr(images, limit, value)
    turns = [{"role": "tool", "content": parts(f"#{seed}", noise(9, 9, seed))} for seed in range(11)]
    for count, dropped in [(8, 0), (9, 2), (10, 2), (11, 4)]:
        prompt = prompt_of(engine, [*asking("Go"), CALL, *turns[:count]])
        assert [f"#{seed}<|vision_start|>" in prompt for seed in range(count)] == [
            seed >= dropped for seed in range(count)
        ]
        assert prompt.count("only the newest are shown") == dropped
    answer = client.post(CHAT, json={"messages": asking(*[noise(9, 9)] * 9)})
    assert answer.status_code == 400
    assert "is past the limit of" in answer.text


@pytest.mark.parametrize("step", ["convert", "resize"])
def test_an_image_that_memory_cannot_hold_is_refused(client, monkeypatch, step):
    def short(*_):
        raise MemoryError

    body = {"messages": asking(noise(9, 9).convert("L"))}
    monkeypatch.setattr(Image.Image, step, short)
    answer = client.post(CHAT, json=body)
    assert (answer.status_code, "needs more memory than is free" in answer.text) == (400, True)


def test_a_body_may_be_larger_where_it_can_hold_images(client):
    body = {"messages": asking(file_of(SCREEN).ljust(13 << 20)), "max_tokens": 1}
    assert client.post(CHAT, json=body).status_code == 200


def test_images_count_against_the_context(client):
    answer = client.post(CHAT, json={"messages": asking(noise(1100, 1100))})
    assert answer.json()["error"]["code"] == "context_length_exceeded"


def test_run_shows_the_model_an_image(engine, folder, device, tmp_path):
    SCREEN.save(path := tmp_path / "screen.png")

    def run(*flags):
        model = ["--target", str(folder), "--device", device, "--context", "256", "--no-drafts", "--no-thinking"]
        return CliRunner().invoke(app, ["run", *model, "--prompt", "What?", "--max-tokens", "6", *flags])

    expected = engine.generate([{"role": "user", "content": [{"type": "image", "image": path}, "What?"]}], max_tokens=6)
    assert run("--image", str(path)).stdout.strip() == expected.text.strip()
    assert "has none" in str(run("--image", str(path), "--no-mmproj").exception)
    assert "is not a PNG" in str(run("--image", __file__).exception)
    assert "cannot be read" in str(run("--image", str(tmp_path / "absent")).exception)


def test_a_damaged_image_part_is_counted_or_refused(client):
    def bodies(url):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        image, screen = {"type": "image", "source": source}, {"type": "computer_screenshot", "image_url": url}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [image, {"type": "document", "source": source}]}
        part = {"type": "image_url", "image_url": {"url": url}}
        yield "/tokenize", {"messages": [{"role": "user", "content": [part], "images": [source["data"]]}]}
        yield f"{MESSAGES}/count_tokens", {"messages": [{"role": "user", "content": [result, image]}]}
        yield RESPONSES, {"input": [{"type": "computer_call_output", "call_id": "a", "output": screen}]}

    rng, url, statuses = random.Random(0), url_of(noise(8, 8)), set()
    for _ in range(CASES // 10):
        for path, body in bodies(rng.choice([url, scrambled(url, rng, "=%,;")])):
            body = mutated(body, rng, ["image", "image_url", "input_image", "url", "data"]) | {"max_tokens": 1}
            statuses.add(status := client.post(path, content=json.dumps(body)).status_code)
            assert status in (200, 400), body
    assert statuses == {200, 400}
