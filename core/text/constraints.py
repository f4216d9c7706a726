"""What a caller demands of a reply's content, be it a chat's or a raw prompt's."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Constraint:
    """The source is a JSON Schema, a regular expression, a tuple of strings, or a grammar in GBNF or Lark."""

    kind: Literal["json", "regex", "choice", "grammar"]
    source: Any
    field: str  # of the request, for errors
