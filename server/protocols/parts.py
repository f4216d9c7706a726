"""Reads what clients leave in a history. An agent resends it every turn, so no type of part or item is refused."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any

from lanewise.core.images.parts import is_image
from lanewise.core.text.prompts.contents import part_text
from lanewise.core.text.prompts.messages import note_for
from lanewise.server.exchange import Json

_LABELS = ("title", "source", "context")  # of a document or a search result
_MEDIA = re.compile("image|audio|video|screenshot")
# A part with one of these keys is a record that says something: a hosted tool's call or result, or a search result.
_SAYING = {"content", "output", "outputs", "result", "results", "stdout", "code", "summary", "current_time", "error"}
_ARGUMENTS = {"input", "arguments", "action", "actions", "queries", "operation"}
_OPAQUE = re.compile(r"id|.*_id|encrypted_.*|signature|fingerprint|data|type|status|caller|citations|cache_control")
_ENCODED = re.compile(r"data:\S*|[\w+/=-]{256,}", re.ASCII)


@dataclass(frozen=True)
class Unread:
    """A part without text. Unless it is an image that the model can see, the core makes a note of it or refuses it."""

    place: str  # in the body
    kind: str
    image: Json = field(default_factory=dict)  # the part itself, if it is one


Piece = str | Unread


def read_parts(place: str, content: str | list[Any]) -> list[Piece]:
    return [content] if isinstance(content, str) else [read_part(f"{place}[{i}]", p) for i, p in enumerate(content)]


def read_part(place: str, part: object) -> Piece:
    if not isinstance(part, dict):
        return part if isinstance(part, str) else Unread(place, "text")
    if (text := part_text(part)) is not None:
        return "\n".join([*(label for key in _LABELS if isinstance(label := part.get(key), str)), text])
    return record_text(part) or Unread(place, kind_of(part), part if is_image(part) else {})


def unnested(part: object) -> list[Any]:
    """The part, and after it the images that a document or a hosted tool's result held among its text."""
    match part:
        case {"type": "mcp_tool_result", "content": list(held), **rest}:
            bare = rest | {"type": "mcp_tool_result", "content": [*filterfalse(is_image, held)]}
        case {"type": "document", "source": {"content": list(held), **source}, **rest}:
            bare = rest | {"type": "document", "source": source | {"content": [*filterfalse(is_image, held)]}}
        case _:
            return [part]
    return [bare, *filter(is_image, held)]


def read_result(place: str, content: Any, read: Callable[[str, Any], Piece] = read_part) -> list[Piece]:
    """What a tool returned: parts, or else JSON of its own."""
    parts = content if isinstance(content, list) else [content]
    if all(isinstance(part, str) or (isinstance(part, dict) and part.keys() & {"type", "text"}) for part in parts):
        return [read(f"{place}[{i}]", each) for i, part in enumerate(parts) for each in unnested(part)]
    return [json.dumps(content, ensure_ascii=False)]


def kind_of(part: Json) -> str:
    """Some vendors' parts have no type, and are known by their one key."""
    return kind if isinstance(kind := part.get("type"), str) else next(iter(part), "part")


def record_text(part: Json) -> str | None:
    """A record's type, and a line for each thing that it says. None for a part that is no record."""
    lines: list[str] = []
    if part.keys() & (_SAYING | _ARGUMENTS) and not _MEDIA.search(kind_of(part)):
        _add_lines(lines, "", part)
    return "\n".join([f"[{kind_of(part):.40}]", *lines]) if lines else None


def _add_lines(lines: list[str], key: str, value: Any) -> None:
    if value in (None, "", [], {}) or _OPAQUE.fullmatch(key) or (isinstance(value, str) and _ENCODED.fullmatch(value)):
        return
    if isinstance(value, list):
        for item in value:
            _add_lines(lines, key, item)
    elif not isinstance(value, dict):
        lines.append(str(value) if key in ("text", "content") else f"{key}: {value}")
    elif key in _ARGUMENTS:
        lines.append(f"{key}: {json.dumps(value, ensure_ascii=False)}")
    elif "type" in value and (text := part_text(value)) is not None:
        lines.append(text)
    elif _MEDIA.search(kind := kind_of(value)) or kind == "document":
        lines.append(note_for(kind))
    else:
        for name, item in value.items():
            _add_lines(lines, name, item)
