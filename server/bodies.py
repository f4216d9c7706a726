"""JSON on its way in and out."""

import json
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lanewise.core.errors import RequestError
from lanewise.server.exchange import Json

MAX_DEPTH = 128
MAX_VALUES = 2_000_000  # a value of two bytes takes some eighty once it is parsed

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_NOT_FINITE = object()


def parse_json(body: bytes | bytearray, field: str = "body") -> Json:
    """`field` names JSON that came as text within a body."""
    subject = "the body" if field == "body" else field
    _check_structure(body, field, subject)
    not_finite = []

    def number(kind: Callable[[str], object], text: str) -> object:
        if math.isfinite(float(text)):
            return kind(text)
        not_finite.append(text)
        return _NOT_FINITE

    real = partial(number, float)
    try:
        text = body.decode("utf-8-sig", "surrogatepass")
        value = json.loads(text, parse_int=partial(number, int), parse_float=real, parse_constant=real)
    except ValueError as error:
        raise RequestError(field, f"{subject} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError(field, f"{subject} must be a JSON object")
    if not_finite:
        if field == "body":
            field = next((key for key, item in value.items() if _holds(item, _NOT_FINITE)), field)[:100]
        raise RequestError(field, f"{field} holds {not_finite[0]:.20}, but numbers must be finite and fit a double")
    return value


def _check_structure(body: bytes | bytearray, field: str, subject: str) -> None:
    """From the brackets and commas outside strings, before anything is built of them."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    opens, closes = ((marks == one) | (marks == other) for one, other in (b"[{", b"]}"))
    if len(marks) - np.count_nonzero(closes) > MAX_VALUES:
        raise RequestError(field, f"{subject} holds more than {MAX_VALUES} values")
    if np.cumsum(opens.view(np.int8) - closes, dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise RequestError(field, f"{subject} is nested more than {MAX_DEPTH} deep")


def _holds(value: object, wanted: object) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value is wanted or any(_holds(item, wanted) for item in items)


def to_json(value: Json | Sequence[object]) -> str:
    """ASCII only: some clients split events at U+2028, and an error may quote half a surrogate pair."""
    return json.dumps(value, separators=(",", ":"))
