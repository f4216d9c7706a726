"""Follows a reply through its grammar, token by token."""

from __future__ import annotations

import re
import weakref
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from lanewise.core.errors import GenerationError
from lanewise.core.text.schemas import MAX_KEYS

if TYPE_CHECKING:
    from lanewise.core.text.tokenizer import Tokenizer

# Each optional property of an object is four items. Verbose errors quote the reply.
_LIMITS = LLParserLimits(max_items_in_row=8 * MAX_KEYS, verbose_errors=False)
_SPECIAL = b"\xff"  # starts the name of a token that has no text; no UTF-8 holds it
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


class Matcher:
    """What it allows depends on the tokens pushed and on nothing else. The grammar is in llguidance's Lark.

    Looking ahead for forced text moves llguidance's parser, and narrows its masks to one way of spelling that text. So
    the parser that judges never looks ahead, and a second one, whose answers are only drafts, does.

    Making one, and the first call of `forced`, each compile the grammar, without the interpreter's lock. A grammar that
    does not compile fails at its first token.
    """

    def __init__(self, tokenizer: Tokenizer, grammar: str) -> None:
        self._tokenizer, self._grammar = tokenizer, grammar
        self._judge = self._start(_NO_FORCING + grammar)
        self._scout: LLMatcher | None = None
        self._unscouted: list[int] = []

    def allows(self, token: int) -> bool:
        if token in self._tokenizer.stop_ids:
            return self._judge.is_accepting()
        allowed = _is_text(self._tokenizer.piece(token)) and self._judge.validate_tokens([token]) == 1
        self._check()
        return allowed

    def allowed(self, vocab: int) -> NDArray[np.bool_]:
        """`allows` for each of a model's ids, which may run past the tokenizer's."""
        bits = np.frombuffer(self._judge.compute_bitmask(), np.uint8)
        self._check()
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
            self._judge.consume_token(token)
            self._check()
            self._unscouted.append(token)

    def forced(self) -> list[int]:
        """The text that must come next, in the tokens that a model is likely to spell it with."""
        if self._scout is None:
            self._scout = self._start(self._grammar)
        self._scout.consume_tokens(self._unscouted)
        self._unscouted.clear()
        return self._scout.compute_ff_tokens()

    def _start(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer.trie.native, grammar, log_level=0, limits=_LIMITS)

    def _check(self) -> None:
        if self._judge.is_error():
            raise GenerationError(f"the reply's grammar failed: {_cause(self._judge.get_error())}")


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


@lru_cache(maxsize=64)
def grammar_fault(grammar: str) -> str | None:
    """Why llguidance cannot follow a grammar, if it cannot. Agents send the same one with every turn."""
    matcher = LLMatcher(_bytes_trie(), grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()
    return _cause(matcher.get_error()) if matcher.is_error() else None


@cache
def _bytes_trie() -> LLTokenizer:
    return LLTokenizer("byte")


def _is_text(piece: bytes) -> bool:
    return bool(piece) and _SPECIAL not in piece


def _cause(error: str) -> str:
    """One line, without its place in a grammar that the caller never saw."""
    first, *others = error.strip().split("\n")
    details = [line.removeprefix("error:") for line in others if line.startswith("error:")]  # of a regular expression
    return re.sub(r"^at \d+\(\d+\): ", "", "".join([first, *details[:1]]))[:300]
