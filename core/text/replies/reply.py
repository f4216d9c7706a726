"""Turns a reply's tokens into text that can be sent at once and never has to be taken back."""

import codecs
from collections.abc import Sequence
from copy import copy
from operator import attrgetter

from lanewise.core.text.tokenizer import Tokenizer

# What a character of the reply is: shown, the first of a hidden token's name, or one further into that name.
_SHOWN, _NAME_START, _IN_NAME = "s", "n", "i"
_MATCHED = attrgetter("matched")


class ReplyText:
    """Turns a reply's tokens into text, and finds its stop strings.

    Holds back half characters, and whatever may still grow into a stop string. A stop is sought in the text that is
    shown, and in that text with the names of hidden tokens, such as control tokens, in their places. It cannot start
    within such a name. The caller's `stops` count only after `min_tokens` tokens, and the model's own `ends` always do.
    """

    def __init__(
        self, tokenizer: Tokenizer | None, stops: Sequence[str], ends: Sequence[str] = (), min_tokens: int = 0
    ) -> None:
        self._tokenizer, self._ends, self._min_tokens = tokenizer, ends, min_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = [_StopMatcher(stop) for stop in (*stops, *ends)]
        self._named_stops: list[_StopMatcher] = []  # these see the names too; none before the first hidden token
        self._kinds = ""  # of the characters that they have matched
        self._held = ""
        self._tokens = 0
        self.stopped: str | None = None  # by which stop string

    def push(self, token: int) -> str:
        """The text that this token makes safe to send."""
        if self._tokenizer is None or self.stopped:
            return ""
        self._tokens += 1
        if piece := self._tokenizer.piece(token):
            return self._release(self._decoder.decode(piece))
        if not self._named_stops:
            self._named_stops, self._kinds = [copy(stop) for stop in self._stops], _SHOWN * len(self._held)
        return self._release(self._tokenizer.spelling(token), hidden=True)

    def flush(self) -> str:
        """What was still held back when the reply ended."""
        if self.stopped:
            return ""
        text = self._release(self._decoder.decode(b"", final=True))
        held, self._held = self._held, ""
        return text + held

    def _release(self, new: str, hidden: bool = False) -> str:
        if not self._stops:
            return "" if hidden else new
        for index, character in enumerate(new):
            complete = [(len(stop.text), stop.text) for stop in self._stops if not hidden and stop.feed(character)]
            if self._named_stops:
                complete += self._with_names(character, _SHOWN if not hidden else _IN_NAME if index else _NAME_START)
            if complete and (due := [found for found in complete if self._is_due(found[1])]):
                text = self._held if hidden else self._held + new[: index + 1]
                (shown, self.stopped), self._held = max(due), ""
                return text[: len(text) - shown]
        text, open_length = self._held if hidden else self._held + new, max(map(_MATCHED, self._stops))
        if self._named_stops:
            self._kinds = self._kinds[len(self._kinds) - max(map(_MATCHED, self._named_stops)) :]
            open_length = max(open_length, self._kinds.count(_SHOWN))
        safe = len(text) - open_length
        self._held = text[safe:]
        return text[:safe]

    def _with_names(self, character: str, kind: str) -> list[tuple[int, str]]:
        """The stops that this character completes, each after the number of its characters that are shown."""
        self._kinds += kind
        matches = [(self._kinds[-len(stop.text) :], stop.text) for stop in self._named_stops if stop.feed(character)]
        return [(kinds.count(_SHOWN), stop) for kinds, stop in matches if kinds[0] != _IN_NAME]

    def _is_due(self, stop: str) -> bool:
        return self._tokens > self._min_tokens or stop in self._ends


class _StopMatcher:
    """Knuth-Morris-Pratt. The table grows only as far as the text has matched, so a long stop costs nothing."""

    def __init__(self, stop: str) -> None:
        self.text = stop
        self._borders = [0, 0]  # for each prefix of the stop, the longest shorter prefix that ends it
        self.matched = 0

    def feed(self, character: str) -> bool:
        """Whether this character completes the stop."""
        self.matched = self._extend(self.matched, character)
        if self.matched == len(self._borders):
            self._borders.append(self._extend(self._borders[-1], character))
        return self.matched == len(self.text)

    def _extend(self, length: int, character: str) -> int:
        while length and not self.text.startswith(character, length):
            length = self._borders[length]
        return length + (self.text[length] == character)
