"""Turns a reply's tokens into text that can be sent at once and never has to be taken back."""

import codecs
from collections.abc import Sequence

from lanewise.core.text.tokenizer import Tokenizer


class ReplyText:
    """Holds back half characters, and whatever may still grow into a stop string."""

    def __init__(self, tokenizer: Tokenizer | None, stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = [_StopMatcher(stop) for stop in stops]
        self._held = ""
        self.stopped: str | None = None  # by which stop string

    def push(self, token: int) -> str:
        """The text that this token makes safe to send."""
        if self._tokenizer is None or self.stopped:
            return ""
        return self._release(self._decoder.decode(self._tokenizer.piece(token)))

    def flush(self) -> str:
        """What was still held back when the reply ended."""
        if self.stopped:
            return ""
        text = self._release(self._decoder.decode(b"", final=True))
        held, self._held = self._held, ""
        return text + held

    def _release(self, new: str) -> str:
        if not self._stops:
            return new
        text = self._held + new
        for end, character in enumerate(new, start=len(self._held) + 1):
            if complete := [stop.text for stop in self._stops if stop.feed(character)]:
                self.stopped, self._held = max(complete, key=len), ""
                return text[: end - len(self.stopped)]
        safe = len(text) - max(stop.matched for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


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
        while length and self.text[length] != character:
            length = self._borders[length]
        return length + (self.text[length] == character)
