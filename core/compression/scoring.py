"""Puts a scorer beside a round loop, which knows nothing of it. The two take turns on one thread."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lanewise.core.messages.protocol import Loop
from lanewise.core.messages.request import Request, Update
from lanewise.core.messages.stats import Stats

if TYPE_CHECKING:
    from lanewise.core.compression.scorer import Scorer


@dataclass(frozen=True)
class ScoringRequest(Request):
    """Asks for a score for each token of its prompt, which is in the scorer's tokens."""


@dataclass(kw_only=True)
class Scores(Update):
    """The one answer to a `ScoringRequest`, unless that fails."""

    scores: NDArray[np.float32]


class ScoringLoop:
    """A loop that gives scoring requests to the scorer, and all others to the loop within it."""

    def __init__(self, loop: Loop, scorer: Scorer) -> None:
        self._loop, self._scorer = loop, scorer
        self.summary, self.tokenizer = loop.summary, loop.tokenizer

    @property
    def busy(self) -> bool:
        return bool(self._scorer.waiting) or self._loop.busy

    def submit(self, stream_id: int, request: Request) -> None:
        if isinstance(request, ScoringRequest):
            self._scorer.add(stream_id, request.prompt)
        else:
            self._loop.submit(stream_id, request)

    def cancel(self, stream_id: int) -> None:
        self._scorer.drop(stream_id)
        self._loop.cancel(stream_id)

    def advance(self) -> list[Update]:
        return self._scorer.advance() + self._loop.advance()

    def update_weights(self, tensors: Mapping[str, Any]) -> list[Update]:
        return self._loop.update_weights(tensors)

    def stats(self) -> Stats:
        stats = self._loop.stats()
        return replace(stats, waiting=stats.waiting + self._scorer.waiting)

    def close(self) -> None:
        self._loop.close()
