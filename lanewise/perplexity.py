"""Measures how well a model predicts a text, and how far its predictions lie from another's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lanewise.core.errors import GenerationError
from lanewise.core.lanes.loop import Lanes
from lanewise.core.messages.request import Request, Sampling


def windows_of(tokens: Sequence[int], bos: int | None, context: int) -> list[tuple[int, ...]]:
    """Cut a text so that each token is scored once, in a window that starts with the BOS or else the token before."""
    if bos is None:
        return [tuple(tokens[first : first + context]) for first in range(0, len(tokens) - 1, context - 1)]
    return [(bos, *tokens[first : first + context - 1]) for first in range(0, len(tokens), context - 1)]


@dataclass
class Measurement:
    """A figure for each token that has been scored. All but the first list need a reference."""

    logprobs: list[float] = field(default_factory=list)
    reference_logprobs: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)  # KL(reference || model), in nats
    agreements: list[bool] = field(default_factory=list)  # whether both have the same likeliest token

    def add(self, window: tuple[int, ...], model: Lanes, reference: Lanes | None) -> None:
        """Score a window. The two models take turns, so that only a round's logits are held."""
        request = Request(window, Sampling(0), 0, draft=False, score_from=1, logits=reference is not None)
        ours = _rows(model, request, self.logprobs)
        theirs = _rows(reference, request, self.reference_logprobs) if reference else ()
        for position, (own, other) in enumerate(zip(ours, theirs, strict=True)):
            if position < len(window) - 1:  # the last row predicts no token of the window
                own, other = own.double().log_softmax(0), other.double().log_softmax(0)
                self.divergences.append(float(torch.where(other > -math.inf, other.exp() * (other - own), 0).sum()))
                self.agreements.append(bool(own.argmax() == other.argmax()))

    def figures(self) -> dict[str, float]:
        """Errors are standard errors of a mean over the tokens."""
        figures = {"tokens": len(self.logprobs), **_perplexity("perplexity", self.logprobs)}
        if not self.divergences:
            return figures
        return figures | {
            **_perplexity("reference_perplexity", self.reference_logprobs),
            "kl_divergence": float(np.mean(self.divergences)),
            "kl_divergence_error": _error(self.divergences),
            "kl_divergence_p99": float(np.percentile(self.divergences, 99)),
            "same_top_token": float(np.mean(self.agreements)),
        }


def _rows(lanes: Lanes, request: Request, logprobs: list[float]) -> Iterator[Tensor]:
    """Run a request, adding its scores to a list. Yields each row of its logits, if it asks for those."""
    lanes.submit(0, request)
    while lanes.busy:
        for update in lanes.advance():
            if update.error:
                raise GenerationError(f"{lanes.summary.name}: {update.error}")
            logprobs += [score.logprob for score in update.prompt_scores]
            yield from () if update.logits is None else torch.from_numpy(update.logits)


def _perplexity(name: str, logprobs: Sequence[float]) -> dict[str, float]:
    perplexity = float(np.exp(-np.mean(logprobs)))
    return {name: perplexity, f"{name}_error": perplexity * _error(logprobs)}


def _error(values: Sequence[float]) -> float:
    return float(np.std(values) / math.sqrt(max(len(values) - 1, 1)))
