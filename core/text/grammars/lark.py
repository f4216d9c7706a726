"""Pieces of grammar in llguidance's Lark. Expressions match bytes, since a model's tokens can split a character."""

import json
import re
from collections.abc import Iterable

from lanewise.core.text.grammars.trial import Unsupported, first_bytes

__all__ = ["ANY", "EMPTY", "GAP", "Rules", "Spelling", "Unsupported", "literal", "repeated", "without"]

MAX_GRAMMAR_BYTES = 1 << 21

ANY = r"/[\x00-\xFE]*/"  # 0xFF marks llguidance's special tokens
GAP = r"/[ \t\r\n]{0,64}/"
EMPTY = '""'

Spelling = tuple[tuple[str, tuple[int, ...]], ...]  # runs of text, each with the tokens that must spell it, if any

_OPTIONS = '%llguidance {"allow_invalid_utf8": true}'
_ENDLESS = 1 << 24  # repeats, which no reply reaches


class Rules:
    """A grammar being written. Each method that adds a rule returns its name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._tokens: list[str] = []
        self._rules: list[str] = []
        self._lexemes: dict[str, str] = {}  # each expression, by its name
        self._size = self._reserved = 0

    def rule(self, *alternatives: str, options: str = "") -> str:
        key = options, " | ".join(alternatives)
        if key not in self._names:
            self._names[key] = self.reserve()
            self.define(self._names[key] + options, *alternatives)
        return self._names[key]

    def reserve(self) -> str:
        """The name for a rule that refers to itself."""
        self._reserved += 1
        return f"r{self._reserved}"

    def define(self, name: str, *alternatives: str) -> None:
        self._rules.append(self._counted(f"{name}: {' | '.join(alternatives)}"))

    def shortest(self, expression: str) -> str:
        """One lexeme, which ends as soon as it can, and then wins over any other that could go on."""
        return self.rule(expression, options="[lazy]")

    def lexeme(self, *alternatives: str) -> str:
        """One lexeme, which goes on for as long as it can."""
        key = "lexeme", " | ".join(alternatives)
        if key not in self._names:
            self._names[key] = name = f"L{len(self._lexemes)}"
            self._lexemes[name] = self._counted(key[1])
        return self._names[key]

    def all_of(self, lexemes: Iterable[str]) -> str:
        return self.lexeme(" & ".join(lexemes))

    def spelt(self, spelling: Spelling) -> str:
        """The expression for runs of text and tokens. A rule of tokens keeps their text as its comment."""
        parts = []
        for text, tokens in spelling:
            parts.append(f"t{len(self._tokens)}" if tokens else literal(text))
            if tokens:
                self._tokens.append(f"{parts[-1]}: {' '.join(f'<[{token}]>' for token in tokens)} // {literal(text)}")
        return " ".join(parts)

    def first_bytes(self, lexeme: str) -> int:
        """A bit for each byte that a lexeme can start with."""
        needed, waiting = {}, [lexeme]
        while waiting:
            if (name := waiting.pop()) not in needed and name in self._lexemes:
                needed[name] = f"{name}: {self._lexemes[name]}"
                waiting += re.findall(r"L\d+", self._lexemes[name])
        return first_bytes("\n".join([_OPTIONS, f"start: {lexeme}", *needed.values()]))

    def possible(self, expression: str) -> bool:
        """Whether any text matches."""
        return bool(self.first_bytes(self.lexeme(f'({expression}) "."')))

    def grammar(self, start: str) -> str:
        lexemes = [f"{name}: {expression}" for name, expression in self._lexemes.items()]
        return "\n".join([_OPTIONS, *self._tokens, f"start: {start}", *self._rules, *lexemes])

    def _counted(self, text: str) -> str:
        self._size += len(text)
        if self._size > MAX_GRAMMAR_BYTES:
            raise Unsupported(f"its grammar has more than {MAX_GRAMMAR_BYTES:,} bytes")
        return text


def literal(text: str) -> str:
    if re.search(r"[\ud800-\udfff]", text):
        raise Unsupported("it holds half a surrogate pair")
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def repeated(expression: str, least: int, most: float) -> str:
    return f"{expression}{{{least},{most if most < _ENDLESS else ''}}}" if most else EMPTY


def without(*texts: str) -> str:
    """Any text in which none of these occurs."""
    return f"{ANY} & ~({ANY} ({' | '.join(map(literal, texts))}) {ANY})"
