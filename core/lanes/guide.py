"""Holds a reply to its grammar and its budget for reasoning. What is allowed follows from the reply so far alone."""

import codecs

import numpy as np
from numpy.typing import NDArray

from lanewise.core.messages.request import Request, Thinking
from lanewise.core.text.grammars.matcher import Matcher
from lanewise.core.text.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # bytes


class Guide:
    """Tells which tokens one reply may take next.

    Making one compiles its grammar, which can take as long as many rounds. Any method may then
    raise a `GenerationError`, if the grammar proves too much to follow.
    """

    def __init__(self, request: Request, tokenizer: Tokenizer | None) -> None:
        self._matcher = Matcher(tokenizer, request.grammar) if request.grammar and tokenizer else None
        if self._matcher and request.drafting:
            self._matcher.forced()  # which has a parser of its own to compile
        self._reasoning = _Reasoning(request.thinking, tokenizer) if request.thinking and tokenizer else None

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoning.tokens if self._reasoning else 0

    @property
    def restricts(self) -> bool:
        """Whether it may yet refuse a token."""
        return bool(self._matcher or (self._reasoning and self._reasoning.limited))

    def allows(self, token: int) -> bool:
        if closing := self._closing():
            return token == closing[0]
        return self._matcher.allows(token) if self._matcher else True

    def allowed(self, vocab: int) -> NDArray[np.bool_]:
        if closing := self._closing():
            return np.asarray(np.arange(vocab) == closing[0])
        return self._matcher.allowed(vocab) if self._matcher else np.ones(vocab, np.bool_)

    def forced(self) -> list[int]:
        """Tokens that are all but sure to come next."""
        return self._closing() or (self._matcher.forced() if self._matcher else [])

    def push(self, token: int) -> None:
        if self._matcher:
            self._matcher.push(token)
        if self._reasoning:
            self._reasoning.push(token)

    def _closing(self) -> list[int]:
        return self._reasoning.closing if self._reasoning else []


class _Reasoning:
    """Counts a reply's tokens up to the end of its reasoning, and ends that when the budget is spent."""

    def __init__(self, thinking: Thinking, tokenizer: Tokenizer) -> None:
        self._thinking, self._tokenizer = thinking, tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._text = ""  # all of the reply until the reasoning is open, and then its tail
        self._open, self._over = not thinking.opener, False
        self._seen = self.tokens = 0
        self.closing: list[int] = []  # still to be forced
        self._enforce()

    @property
    def limited(self) -> bool:
        return bool(self.closing) or (self._thinking.budget is not None and not self._over)

    def push(self, token: int) -> None:
        forced, self.closing = self.closing, self.closing[1:]
        if self._over:
            return
        self._seen += 1
        self._text += self._decoder.decode(self._tokenizer.piece(token))
        if not self._open:
            opener, self._text = self._thinking.opener, self._text.lstrip()
            self._open = self._text.startswith(opener)
            self._over = not (self._open or opener.startswith(self._text))
        if self._open:
            self.tokens = self._seen
            self._over = any(closer in self._text for closer in self._thinking.closers)
            self._text = self._text[-max(map(len, self._thinking.closers)) :]
        if not forced:
            self._enforce()

    def _enforce(self) -> None:
        """Start to close the reasoning if its budget is spent. A character that was begun may be finished first."""
        if self._open and not self._over and self._thinking.budget is not None:
            grace = _LONGEST_CHARACTER - 1 if self._decoder.getstate()[0] else 0
            if self.tokens >= self._thinking.budget + grace:
                self.closing = list(self._thinking.closing)
