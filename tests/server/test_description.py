"""The routes against their OpenAPI description, with sound bodies and with damaged ones."""

import json
import logging
import random
from dataclasses import replace

import pytest
from fastapi.openapi.models import OpenAPI
from jsonschema import Draft202012Validator

from lanewise.families.qwen35.chat import markup
from lanewise.server.app import _routes
from lanewise.server.endpoint import Service
from tests.server.bodies import BODIES
from tests.support.chat_models import chat_tokenizer
from tests.support.chat_templates import TAGGED
from tests.support.mutation import CASES, mutated, places
from tests.support.operation import scripted, serving
from tests.support.wire import call

THE_PAGES_OWN = {"/", "/static/{file}", "/lanes"}


@pytest.fixture(scope="module")
def served():
    lanes = scripted(chat_tokenizer(TAGGED, markup))
    submit = lanes.submit
    lanes.submit = lambda id, asked: submit(id, asked if lanes.replies else replace(asked, max_tokens=3))
    with serving(lanes) as served:
        yield served


@pytest.fixture(scope="module")
def description(served):
    return served.client.get("/openapi.json").json()


def validator(description, schema):
    return Draft202012Validator(schema | {"components": description["components"]})


def check(description, path, response):
    answers = description["paths"][path][response.request.method.lower()]["responses"]
    status, media_type = str(response.status_code), response.headers["content-type"].partition(";")[0]
    schema = answers.get(status, answers.get(f"{status[0]}XX"))["content"][media_type]["schema"]
    validator(description, schema).validate(response.json() if media_type == "application/json" else response.text)


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


def test_it_is_openapi_and_has_every_route(served, description):
    OpenAPI.model_validate(description)
    for schema in description["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
    routes = _routes(Service(served.engine, None, None, None, None, None)).routes
    served_routes = {(route.path_format, method) for route in routes for method in route.methods - {"HEAD"}}
    described = {
        (path, key.upper()) for path, item in description["paths"].items() for key in item.keys() - {"parameters"}
    }
    assert served_routes == described | {(path, "GET") for path in THE_PAGES_OWN}


@pytest.mark.parametrize(("model", "status"), [("script", 200), ("another", 404)])
def test_every_get_answers_as_described(served, description, model, status):
    for path in [path for path, item in description["paths"].items() if "get" in item]:
        response = served.client.get(path.format(wanted=model))
        assert response.status_code == (status if "{" in path else 200)
        check(description, path, response)


@pytest.mark.parametrize("path", BODIES)
def test_a_reply_with_reasoning_text_and_a_call_is_as_described(served, description, path):
    limits = ("max_tokens", "max_output_tokens", "tool_choice", "response_format", "reasoning")
    body = {key: value for key, value in BODIES[path].items() if key not in limits} | {"thinking": {"type": "enabled"}}
    served.lanes.say("Hm.\n</think>\n\nSo.\n\n" + call("weather", city="oslo"))
    response = served.client.post(path, json=body)
    served.lanes.replies.clear()
    assert response.status_code == 200, response.text
    check(description, path, response)


@pytest.mark.parametrize("path", BODIES)
def test_a_damaged_body_is_served_or_refused_as_described_and_never_a_failure(served, description, path, caplog):
    rng, statuses = random.Random(path), set()
    request = description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    allowed = validator(description, request)
    words = sorted(
        {
            text
            for at, key in places([description["components"], BODIES])
            for text in (key, at[key])
            if isinstance(text, str)
        }
    )
    assert allowed.is_valid(BODIES[path])
    assert served.client.post(path, json=BODIES[path]).status_code == 200
    for _ in range(CASES // 2):
        body = mutated(BODIES[path], rng, words)
        if rng.random() < 0.3:
            body["stream"] = True
        response = served.client.post(path, content=json.dumps(body))
        statuses.add(response.status_code)
        assert response.status_code in ((200, 400) if allowed.is_valid(without_nulls(body)) else (400,)), body
        check(description, path, response)
        assert [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR] == [], body
    assert statuses == {200, 400}
