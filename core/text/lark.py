"""Pieces of grammar in llguidance's Lark. Expressions match bytes, since a model's tokens can split a character."""

import json
from typing import Any

from lanewise.core.text.chat import Schema

MAX_GRAMMAR_BYTES = 1 << 21

ANY = r"/[\x00-\xFE]*/"  # 0xFF marks llguidance's special tokens
GAP = r"/[ \t\r\n]{0,64}/"

# Unbounded whitespace lets a model that has nothing to say fill its whole reply with it.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
INDENTED = {"whitespace_pattern": r"[ \t\n]{1,40}"}


class Unsupported(Exception):
    """A schema asks for what no grammar here can enforce."""


class Rules:
    """A grammar being written. Each method that adds a rule returns its name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._lexemes: dict[str, str] = {}
        self._size = 0

    def rule(self, *alternatives: str, options: str = "") -> str:
        body = " | ".join(alternatives)
        self._size += len(body)
        if self._size > MAX_GRAMMAR_BYTES:
            raise Unsupported(f"its grammar has more than {MAX_GRAMMAR_BYTES:,} bytes")
        return self._names.setdefault((options, body), f"r{len(self._names)}")

    def shortest(self, expression: str) -> str:
        """One lexeme, which ends as soon as it can, and then wins over any other that could go on."""
        return self.rule(expression, options="[lazy]")

    def lexeme(self, expression: str) -> str:
        """One lexeme, which goes on for as long as it can."""
        return self._lexemes.setdefault(expression, f"L{len(self._lexemes)}")

    def json(self, schema: Schema, layout: dict[str, Any]) -> str:
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': layout})}")

    def grammar(self, start: str) -> str:
        rules = [f"{name}{options}: {body}" for (options, body), name in self._names.items()]
        rules += [f"{name}: {expression}" for expression, name in self._lexemes.items()]
        return "\n".join(['%llguidance {"allow_invalid_utf8": true}', f"start: {start}", *rules])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def without(text: str) -> str:
    """Any text in which this one does not occur."""
    return f"{ANY} & ~({ANY} {literal(text)} {ANY})"
