"""Follows a reply through its grammar, token by token."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from time import thread_time
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from lanewise.core.errors import GenerationError
from lanewise.core.text.grammars.trial import byte_matcher, next_bytes, one_line, start_matcher

if TYPE_CHECKING:
    from lanewise.core.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # starts the name of a token that has no text; no UTF-8 holds it
_LONGEST_PIECE = 1000  # bytes. llguidance cannot hold much more, so under a grammar such text takes several tokens
_AHEAD = 256  # bytes of forced text that are known at a time
_SAVED_SECONDS = 1.0  # of processor time that a grammar may take at once
_SECONDS_PER_TOKEN = 0.05  # and that it may take on average

_Result = TypeVar("_Result")


class Matcher:
    """Tells which tokens a grammar allows next.

    What it allows depends on the tokens pushed and on nothing else. The grammar is in llguidance's Lark. Making one,
    and the first call of `forced`, each compile the grammar, without the interpreter's lock. A grammar that does not
    compile fails at its first token. So does one that turns slow, since every stream waits for its steps.
    """

    def __init__(self, tokenizer: Tokenizer, grammar: str) -> None:
        self._tokenizer, self._grammar = tokenizer, grammar
        self._judge = start_matcher(tokenizer.trie.native, grammar)
        self._scout: LLMatcher | None = None  # runs ahead by bytes, through text that is forced
        self._scouted = 0
        self._text = bytearray()  # the reply, and then what the scout has found
        self._length = 0  # of the reply
        self._last: list[int] = []
        self._seconds = _SAVED_SECONDS

    def allows(self, token: int) -> bool:
        if token in self._tokenizer.stop_ids:
            return self._step(self._judge.is_accepting)
        return _is_text(self._tokenizer.piece(token)) and self._step(self._judge.validate_tokens, [token]) == 1

    def allowed(self, vocab: int) -> NDArray[np.bool_]:
        """`allows` for each of a model's ids, which may run past the tokenizer's."""
        bits = np.frombuffer(self._step(self._judge.compute_bitmask), np.uint8)
        mask = np.zeros(vocab, np.bool_)
        known = min(vocab, len(self._tokenizer.pieces))
        mask[:known] = np.unpackbits(bits, count=known, bitorder="little") & self._tokenizer.trie.is_text[:known]
        mask[[token for token in self._tokenizer.stop_ids if 0 <= token < vocab]] = self._judge.is_accepting()
        if not mask.any():
            raise GenerationError("the reply cannot go on within its grammar: no token of the model fits")
        return mask

    def push(self, token: int) -> None:
        """Go on by a token that is allowed."""
        if token not in self._tokenizer.stop_ids:
            self._seconds = min(self._seconds + _SECONDS_PER_TOKEN, _SAVED_SECONDS)
            self._step(self._judge.consume_token, token)
            piece = self._tokenizer.piece(token)
            self._text[self._length : self._length + len(piece)] = piece
            self._length, self._last = self._length + len(piece), [token]

    def forced(self) -> list[int]:
        """The start of the text that must come next, in the tokens that a model is likely to spell it with."""
        if self._scout is None:
            self._scout = byte_matcher(self._grammar)
        if not (ahead := self._step(self._look_ahead, self._scout)):
            return []
        tokens, _ = self._tokenizer.trie.native.tokenize_partial(ahead, self._last)
        return tokens[: self._step(self._judge.validate_tokens, tokens)]

    def _look_ahead(self, scout: LLMatcher) -> bytes:
        scout.consume_tokens(list(self._text[self._scouted :]))
        while len(self._text) < self._length + _AHEAD and not scout.is_accepting():
            if (allowed := next_bytes(scout)).bit_count() != 1:
                break
            self._text.append(allowed.bit_length() - 1)
            scout.consume_token(self._text[-1])
        self._scouted = len(self._text)
        return bytes(self._text[self._length :])

    def _step(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        start = thread_time()
        result = work(*arguments)
        self._seconds -= thread_time() - start
        if self._judge.is_error():
            raise GenerationError(f"the reply's grammar failed: {one_line(self._judge.get_error())}")
        if self._seconds < 0:
            raise GenerationError("the reply's grammar failed: it has become too slow to follow")
        return result


class Trie:
    """A vocabulary as llguidance walks it. Its end token is one past the last, as `Matcher` judges stops itself."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.is_text = np.array([_is_text(piece) for piece in tokenizer.pieces], np.bool_)
        self.native = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)))


class _Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = enumerate([*tokenizer.pieces, b""])
        self.tokens = [piece if _is_text(piece) else b"%b[%d]" % (_SPECIAL, token) for token, piece in pieces]
        self.eos_token_id, self.bos_token_id = len(self.tokens) - 1, None
        self._tokenizer = weakref.proxy(tokenizer)  # the collector cannot see a cycle through llguidance

    def __call__(self, text: bytes) -> list[int]:
        return list(self._tokenizer.encode_fragment(text.decode()))


def _is_text(piece: bytes) -> bool:
    return 0 < len(piece) <= _LONGEST_PIECE and _SPECIAL not in piece
