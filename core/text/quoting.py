"""Keeps a caller's text from being taken for the tokens that give a prompt its structure."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import permutations
from typing import Any, TypeVar

import numpy as np

from lanewise.core.errors import RequestError

# Added tokens are cut out before text is normalised. So a `BREAK` inside one hides it, and the normaliser then takes
# the break away. The escapes are Unicode noncharacters.
ESCAPE = "\ufdd0"
BREAK = ESCAPE + "\ufdd1"
ESCAPED_ESCAPE = ESCAPE + "\ufdd2"

_STAND_INS = "0123456789_.+*:;=?@!"  # which neither JSON, `repr` nor a change of case alters
_LETTER = re.compile("[A-Za-z]")
_SWITCH_IN_A_WORD = r"/(?=(?:no_)?think[\w/])"  # templates that obey /think cut it out, even of /home/thinker

Data = TypeVar("Data")


class Quoter:
    """Finds where a caller's text spells a token in a prompt, whatever the template has done to that text.

    Such text is written twice, with one character of each token masked in two ways. The prompts differ at just those
    characters, which are then put back behind a `BREAK`. A template sees no escape, and every text has its own length.
    """

    def __init__(self, tokens: Iterable[str], template: str = "") -> None:
        cuts = [(token, _masked_index(token)) for token in sorted(tokens) if len(token) > 1]
        starts = [f"{re.escape(token[:cut])}(?={re.escape(token[cut:])})" for token, cut in cuts]
        starts += [_SWITCH_IN_A_WORD] if "/no_think" in template else []
        self._tokens = re.compile(f"({'|'.join(starts) or '(?!)'})(.)", re.DOTALL)
        masked = sorted({token[cut] for token, cut in cuts} | {"n", "t"})
        self._masks = dict(zip(masked, permutations(_STAND_INS, 2), strict=False))
        self._originals = {pair: character for character, pair in self._masks.items()}

    def __call__(self, write: Callable[[Data], str], data: Data) -> str:
        """What `write` makes of a caller's data, for `Tokenizer.encode_quoted`."""
        masked, count = self._masked(data, 0)
        text = write(masked)
        return self._unmasked(text, write(self._masked(data, 1)[0])) if count else escaped(text)

    def _masked(self, data: Data, way: int) -> tuple[Data, int]:
        count = 0

        def mask(text: str) -> str:
            nonlocal count
            text, found = self._tokens.subn(lambda at: at[1] + self._masks.get(at[2], "??")[way], mended(text))
            count += found
            return text

        try:
            return _map_text(data, mask), count
        except RecursionError:
            raise RequestError("messages", "messages or the template's variables are nested too deeply") from None

    def _unmasked(self, one: str, other: str) -> str:
        """Should a template treat the two masks differently, they stay, which is as safe."""
        if len(one) != len(other):
            return escaped(one)
        ours, theirs = (np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32) for text in (one, other))
        pieces, start = [], 0
        for index in np.flatnonzero(ours != theirs).tolist():
            if original := self._originals.get((one[index], other[index])):
                pieces += [escaped(one[start:index]), BREAK, escaped(original)]
                start = index + 1
        return "".join([*pieces, escaped(one[start:])])


def escaped(text: str) -> str:
    """Text for `Tokenizer.encode_quoted` in which every token counts."""
    return text.replace(ESCAPE, ESCAPED_ESCAPE)


def mended(text: str) -> str:
    """Clients that cut text by UTF-16 units leave halves of surrogate pairs. Each lone one becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _masked_index(token: str) -> int:
    """That of a letter, if there is one after the token's first character: no template escapes a letter."""
    return letter.start() if (letter := _LETTER.search(token, 1)) else 1


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    if isinstance(value, Mapping):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    return value
