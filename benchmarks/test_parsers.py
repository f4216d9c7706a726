"""The parsers on their largest and most awkward inputs: `pytest benchmarks/test_parsers.py`."""

import pytest

from lanewise.core.errors import RequestError
from lanewise.core.text.grammars.lark import Unsupported
from lanewise.core.text.grammars.patterns import pattern_of
from lanewise.core.weights.gguf_file import open_gguf
from tests.core.text.grammars.test_patterns import DOUBLING
from tests.core.text.replies.test_parser import CALL
from tests.core.weights.test_gguf_file import large_header
from tests.support.chat_forms import asking, parser_for, parts_of, tokenizer_for
from tests.support.requests import request_for

REPLIES = {"spaces": " ", "openers": "<tool_call>\n", "half-calls": CALL[:50], "calls": CALL}
GRAMMARS = {
    "open-strings": "start: " + '"\\' * 30_000,
    "open-expressions": "start: " + "/\\" * 30_000,
    "last-is-wrong": "start: " + "/a/ " * 10_000 + "/[/",
    "doubling": DOUBLING,
}


@pytest.mark.parametrize("length", [4_000, 40_000])
@pytest.mark.parametrize("name", REPLIES)
def test_reply(benchmark, name, length):
    text = REPLIES[name] * (length // len(REPLIES[name]))
    pieces = [text[at : at + 4] for at in range(0, len(text), 4)]
    assert benchmark(lambda: parts_of(parser_for("tagged", asking(thinking=False)), *pieces))


@pytest.mark.parametrize("name", GRAMMARS)
def test_refused_grammar(benchmark, name):
    benchmark(pytest.raises, Unsupported, pattern_of, "lark", GRAMMARS[name])


def test_refused_schema(benchmark):
    chat = asking(schema={"enum": [f"value {n}" for n in range(30_000)]})
    benchmark(pytest.raises, RequestError, request_for, tokenizer_for("tagged"), chat)


def test_header(benchmark, tmp_path):
    tokens = [f"token{index}" for index in range(250_000)]
    assert benchmark(open_gguf, large_header(tmp_path / "large.gguf", tokens)).metadata["tokens"] == tokens
