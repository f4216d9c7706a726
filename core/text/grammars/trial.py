"""Tries grammars on a vocabulary of single bytes. Only a capped process may do that with what a caller wrote."""

import random
import re
from functools import cache, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lanewise.core.errors import printable
from lanewise.core.text.schemas import MAX_KEYS

# Each optional property of an object is several items. Verbose errors quote the reply.
LIMITS = LLParserLimits(
    max_items_in_row=8 * MAX_KEYS, step_max_items=500_000, initial_lexer_fuel=5_000_000, verbose_errors=False
)

_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_TOKENS = re.compile(r"^(t\d+: )[^/]*// ", re.MULTILINE)
_WALK = 128  # bytes


class Unsupported(Exception):
    """A schema or a grammar asks for what cannot be enforced."""

    def __init__(self, cause: str) -> None:
        super().__init__(printable(cause))  # it may quote what the caller wrote


def start_matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """A matcher that never runs ahead through forced text, which has no bound and would narrow its masks."""
    return LLMatcher(vocabulary, _NO_FORCING + grammar, log_level=0, limits=LIMITS)


def byte_matcher(grammar: str) -> LLMatcher:
    """A matcher whose tokens are bytes. Where the grammar names a model's tokens, it takes their text."""
    head, start, rest = grammar.partition("\nstart: ")
    return start_matcher(_bytes(), _TOKENS.sub(r"\1", head) + start + rest)


def next_bytes(matcher: LLMatcher) -> int:
    """A bit for each byte that may come next."""
    return int.from_bytes(matcher.compute_bitmask(), "little") & (1 << 255) - 1  # 0xFF starts the special tokens


@lru_cache(maxsize=1024)
def first_bytes(grammar: str) -> int:
    matcher = byte_matcher(grammar)
    allowed = next_bytes(matcher)
    if matcher.is_error() and "NoExtension" not in matcher.get_error():
        raise Unsupported(one_line(matcher.get_error()))
    return allowed


def try_out(grammar: str) -> None:
    """Compile a grammar and follow it for a while at random, as some blow up only then."""
    matcher, rng = byte_matcher(grammar), random.Random(0)
    for _ in range(_WALK):
        if not (allowed := next_bytes(matcher)):
            break
        offset = rng.randrange(allowed.bit_length())
        later = allowed >> offset
        matcher.consume_token(offset + (later & -later).bit_length() - 1)
    if matcher.is_error():
        raise Unsupported(one_line(matcher.get_error()))


def one_line(error: str) -> str:
    """An error of llguidance, without its place in a grammar that the caller never saw."""
    first, *others = error.strip().split("\n")
    details = [line.removeprefix("error:") for line in others if line.startswith("error:")]  # of a regular expression
    cause = re.sub(r"^at \d+\(\d+\): ", "", "".join([first, *details[:1]]))
    return "Unsatisfiable: no text can follow it to its end" if "NoExtension" in cause else cause[:300]


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
