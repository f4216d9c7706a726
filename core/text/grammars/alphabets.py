"""How the characters of a string are written: as they are, or escaped as in JSON."""

import json

from lanewise.core.text.grammars.lark import Rules, literal

ANY_CHARACTER = r"[\s\S]"

_ESCAPED = ['"', "\\", *map(chr, range(32))]


class Alphabet:
    """Writes each character as itself. Its methods return expressions for a lexeme."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    def text(self, text: str) -> str:
        return literal(text)

    def one_of(self, characters: str, flags: str = "") -> str:
        """One character of a class, which is in Rust's syntax and has its brackets."""
        return self.rules.lexeme(f"/(?u{flags}:{characters})/")

    @property
    def character(self) -> str:
        return self.one_of(ANY_CHARACTER)

    @property
    def anything(self) -> str:
        return self.rules.lexeme(f"{self.character}*")


class JsonAlphabet(Alphabet):
    """Gives each character one spelling, so that no escape gets a string past a pattern that bars it."""

    def text(self, text: str) -> str:
        return literal(_escaped(text))

    def one_of(self, characters: str, flags: str = "") -> str:
        held = self.rules.first_bytes(super().one_of(characters, flags))
        escapes = [self.text(character) for character in _ESCAPED if held >> ord(character) & 1]
        return self.rules.lexeme(super().one_of(rf'[{characters}&&[^"\\\x00-\x1f]]', flags), *escapes)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
