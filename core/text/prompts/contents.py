"""The text in a message's content parts, whichever vendor's they are."""

import base64
import re
from collections.abc import Iterable, Mapping
from itertools import pairwise

_TEXT_TYPE = re.compile(r"text/|application/(?:json|xml|(?:x-)?yaml)\b")
_CUT_PAIR = re.compile("(?<=[\ud800-\udbff])\n(?=[\udc00-\udfff])")
_DEPTH = 4  # of parts within parts


class Inline(str):
    """Text that is joined to its neighbours as it is."""


def part_text(part: object, depth: int = _DEPTH) -> str | None:
    """The text that a part holds. None if it holds none."""
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)} | {"thinking": str(text)}:
            return text
        case {"source": {"type": "text", "data": str(text)}} | {"type": "reasoning.summary", "summary": str(text)}:
            return text
        case {"source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return _file_text(kind, data)
        case {"file_data": str(url)} | {"file": {"file_data": str(url)}}:
            kind, _, data = url.removeprefix("data:").partition(";base64,")
            return _file_text(kind, data)
        case {"type": str()} if depth and (inner := _inner(part)) is not None:
            return joined(part_text(item, depth - 1) for item in inner) or None
    return None


def is_reasoning(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("thinking", "reasoning", "redacted_thinking")


def joined(texts: Iterable[str | None]) -> str:
    """Each text on a line of its own, unless a character was cut in two between them."""
    whole = [text for text in texts if text]
    rest = [text if Inline in (type(before), type(text)) else f"\n{text}" for before, text in pairwise(whole)]
    return _CUT_PAIR.sub("", "".join([whole[0], *rest])) if rest else "".join(whole)


def _file_text(media_type: str, data: str) -> str | None:
    try:
        return base64.b64decode(data).decode(errors="replace") if _TEXT_TYPE.match(media_type) else None
    except ValueError:
        return None


def _inner(part: object) -> list[object] | None:
    match part:
        case {"content": held} | {"source": {"content": held}} | {"thinking": held} | {"resource": held}:
            return held if isinstance(held, list) else [held]
    return None
