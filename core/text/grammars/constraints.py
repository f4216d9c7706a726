"""What a caller demands of a reply's content, be it a chat's or a raw prompt's."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal

from lanewise.core.errors import RequestError
from lanewise.core.text.schemas import MAX_BYTES, check_schema


@dataclass(frozen=True)
class Constraint:
    """A form that a reply must have.

    The source is a JSON Schema, a regular expression, a tuple of strings, or a grammar in GBNF or Lark.
    """

    kind: Literal["json", "regex", "choice", "grammar"]
    source: Any
    field: str  # of the request, for errors

    @property
    def subject(self) -> str:
        return f"the schema of {self.field}" if self.kind == "json" else self.field

    def checked(self) -> "Constraint":
        """The same with a source that is within the limits and can be hashed: a schema becomes its JSON."""
        if self.kind == "json":
            check_schema(self.field, self.subject, self.source)
            return replace(self, source=json.dumps(self.source))
        listed = self.kind == "choice"
        texts = self.source if listed else [self.source]
        if not isinstance(texts, list | tuple) or not texts or not all(isinstance(text, str) for text in texts):
            raise RequestError(self.field, f"{self.field} must be {'one or more strings' if listed else 'a string'}")
        if (size := sum(map(len, texts)) + len(texts) - 1) > MAX_BYTES:
            raise RequestError(self.field, f"{self.field} has {size:,} characters, and the limit is {MAX_BYTES:,}")
        return replace(self, source=tuple(texts)) if listed else self
