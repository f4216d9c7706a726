"""Gives prompt tokens the logprobs that drawing them would have given."""

import math
from collections.abc import Sequence
from dataclasses import fields

import torch
from torch import Tensor

from lanewise.core.kernels.layout import Count, Layout
from lanewise.core.kernels.staging import Download
from lanewise.core.lanes.sampler import Sampler
from lanewise.core.lanes.window import Window
from lanewise.core.messages.request import TokenScore
from lanewise.core.model import Model


class PromptScorer:
    """Runs the head over a round's scored rows, a slice at a time, so that their logits are never all held.

    The normaliser is the draw's own, and all else only picks and counts, so no sum is made a second way.
    """

    def __init__(self, model: Model, outputs: int) -> None:
        """`outputs` is the most rows of logits that the memory plan has room for."""
        self._model, self._outputs, device = model, outputs, model.ops.device
        self._greedy = Sampler(1, model.vocab, device).tables
        zeros = torch.zeros(outputs, dtype=torch.int32, device=device)
        counts = torch.full((len(Count),), outputs, dtype=torch.int32, device=device)
        self._layout = Layout(**{field.name: zeros for field in fields(Layout)} | {"counts": counts})

    def score(self, x: Tensor, windows: Sequence[Window], held: int) -> dict[Window, list[TokenScore]]:
        """The scores of each window's targets, from what the last layer passed on.

        The round still holds `held` rows of logits, though no longer their draws' scratch.
        """
        rows, tokens, first = list[int](), list[int](), 0
        for window in windows:
            rows += range(first + window.targets.row, first + window.targets.row + len(window.targets.tokens))
            tokens += window.targets.tokens
            first += len(window.tokens)
        top, step = max(window.targets.top for window in windows), self._outputs - held // 2
        slices = [self._slice(x, rows[at : at + step], tokens[at : at + step], top) for at in range(0, len(rows), step)]
        scores = (row for download in slices for row in zip(*(part.tolist() for part in download.wait()), strict=True))
        return {
            window: [_score(window.targets.top, *next(scores)) for _ in window.targets.tokens] for window in windows
        }

    def logits(self, x: Tensor, rows: list[int]) -> Tensor:
        """Of some rows of what the last layer passed on."""
        ops = self._model.ops
        return self._model.head(ops.take(x, torch.tensor(rows, dtype=torch.int32).to(ops.device, non_blocking=True)))

    def _slice(self, x: Tensor, rows: list[int], tokens: list[int], top: int) -> Download:
        """Each row's logprobs, of its token and then of the likeliest; the ids of those; and the token's rank."""
        ops, logits = self._model.ops, self.logits(x, rows)
        normalisers = ops.draw(logits, self._greedy, self._layout).normalisers
        ids = [torch.tensor(tokens)[:, None].to(ops.device, non_blocking=True)]
        picked = [own := logits.gather(1, ids[0])]
        for _ in range(min(top, logits.shape[1])):  # unlike `topk`, `max` gives a tie to the lower id
            best, token = logits.max(1, keepdim=True)
            logits.scatter_(1, token, -math.inf)
            picked.append(best)
            ids.append(token)
        values = torch.cat(picked, 1)
        likelier = logits.gt_(own).sum(1).long() + (values > own).sum(1)  # in place, as a copy is not planned for
        return Download(values - normalisers[:, None], torch.cat(ids, 1), likelier + 1)


def _score(top: int, logprobs: list[float], ids: list[int], rank: int) -> TokenScore:
    return TokenScore(logprobs[0], rank, list(zip(ids[1 : top + 1], logprobs[1 : top + 1], strict=True)))
