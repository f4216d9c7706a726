"""What editors ask of a reply that fills a gap: llama.cpp's `infill` sampler, and limits on its lines."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from itertools import permutations

import numpy as np

from lanewise.core.kernels.reference import noise_at, noise_keys
from lanewise.core.messages.request import InfillRules, Request, Sampling
from lanewise.core.text.replies.reply import ReplyText
from lanewise.core.text.tokenizer import Tokenizer

_END_WEIGHT = 3  # times the candidates; with that weight, an end that outweighs all text is taken
_LEAST_CHANCE = 0.2  # of text that is worth offering
_BY_LINES = "\0lines"  # in the place of a stop string


def draw_infill(
    top: Sequence[tuple[int, float]],
    sampling: Sampling,
    position: int,
    piece: Callable[[int], bytes],
    ends: Collection[int],
) -> int:
    """Draw from a row's top-k logprobs, ending the reply where the model is unsure. Like any draw, it is pure."""
    chances = _nucleus(top, sampling.top_p)
    ending = sum(chance for token, chance in chances.items() if token in ends)
    if _END_WEIGHT * len(chances) * ending > 1 - ending:
        chances = {token: chance for token, chance in chances.items() if token in ends}
    else:
        chances = _at_least(_merged(chances, piece), _LEAST_CHANCE, ends)
        if not (texts := sum(token not in ends for token in chances)):
            return min(ends, default=top[0][0])
        chances = _at_least(chances, sum(chances.values()) / (texts + 1), ends) or chances
    tokens, keys = np.array([*chances]), noise_keys(np.array([sampling.seed % 2**64], np.uint64), np.array([position]))
    return int(tokens[np.argmax(np.log([*chances.values()]) + noise_at(keys, tokens))])


def _nucleus(top: Sequence[tuple[int, float]], top_p: float) -> dict[int, float]:
    """The likeliest tokens that hold this share of the chances, scaled to a sum of one."""
    weights = np.exp([logprob - top[0][1] for _, logprob in top])
    sums = weights.cumsum()
    count = min(int(sums.searchsorted(top_p * sums[-1])) + 1, len(top))
    return {token: weight / sums[count - 1] for (token, _), weight in zip(top[:count], weights, strict=False)}


def _merged(chances: dict[int, float], piece: Callable[[int], bytes]) -> dict[int, float]:
    """Where one token's text starts another's, the likelier takes the chances of both."""
    merged, pieces = dict(chances), {token: piece(token) for token in chances}
    for short, long in permutations(chances, 2):
        if short in merged and long in merged and pieces[short] and pieces[long].startswith(pieces[short]):
            kept, dropped = (long, short) if merged[long] > merged[short] else (short, long)
            merged[kept] += merged.pop(dropped)
    return merged


def _at_least(chances: dict[int, float], least: float, ends: Collection[int]) -> dict[int, float]:
    return {token: chance for token, chance in chances.items() if chance >= least or token in ends}


class InfillText(ReplyText):
    """A reply's text that also ends before a line with too little indent, or after a line that ends late."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        request: Request,
        rules: InfillRules,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(tokenizer, request.stop, request.ends, request.min_tokens)
        self._rules, self._clock = rules, clock
        self._deadline: float | None = None  # from the first token on
        self._indent: str | None = None  # of a later line, held back while it has no more

    def push(self, token: int) -> str:
        if self._deadline is None:
            self._deadline = self._clock() + (self._rules.seconds or math.inf)
        return self._lines(super().push(token), late=self._clock() > self._deadline)

    def flush(self) -> str:
        text = self._lines(super().flush(), late=False)
        return text + (self._indent or "")

    def _lines(self, text: str, late: bool) -> str:
        shown = ""
        for character in text:
            if self._indent is not None and character in " \t":
                self._indent += character
                continue
            shallow = self._indent is not None and len(self._indent) < self._rules.indent and character not in "\r\n"
            shown += "" if shallow else (self._indent or "") + character
            self._indent = "" if character == "\n" else None
            if shallow or (late and character == "\n"):
                self.stopped = _BY_LINES
                break
        return shown
