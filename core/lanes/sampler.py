"""Keeps each stream's sampling settings where the device can read them."""

from collections.abc import Sequence

import torch

from lanewise.core.kernels.ops import DrawTables
from lanewise.core.messages.request import Sampling

_COLDEST = 1e-5  # below this a temperature counts as 0, rather than overflow the scores


class Sampler:
    """The tables that the draw reads, with a row for each slot."""

    def __init__(self, slots: int, vocab: int, device: torch.device) -> None:
        def table(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return torch.zeros(slots, *shape, dtype=dtype, device=device)

        self._vocab = vocab
        self._adjusted = [False] * slots
        self.tables = DrawTables(
            seeds=table(torch.int64),
            temperature=table(torch.float32),
            top_p=table(torch.float32),
            min_p=table(torch.float32),
            repetition=table(torch.float32),
            presence=table(torch.float32),
            frequency=table(torch.float32),
            top_k=table(torch.int32),
            adjusted=table(torch.int32),
            seen=table(torch.int32, vocab),
            bias=table(torch.float32, vocab),
        )

    def open(self, slot: int, sampling: Sampling, prompt: Sequence[int]) -> None:
        tables = self.tables
        tables.seeds[slot] = (sampling.seed + 2**63) % 2**64 - 2**63
        tables.temperature[slot] = sampling.temperature if sampling.temperature >= _COLDEST else 0
        tables.top_k[slot] = sampling.top_k if sampling.top_k < self._vocab else 0
        tables.top_p[slot] = sampling.top_p
        tables.min_p[slot] = sampling.min_p
        penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
        tables.adjusted[slot] = self._adjusted[slot] = penalties != (1, 0, 0) or bool(sampling.logit_bias)
        if self._adjusted[slot]:
            tables.repetition[slot], tables.presence[slot], tables.frequency[slot] = penalties
            seen, bias = torch.zeros(self._vocab, dtype=torch.int32), torch.zeros(self._vocab)
            seen[list(prompt)] = 1
            bias[list(sampling.logit_bias)] = torch.tensor(list(sampling.logit_bias.values()), dtype=torch.float32)
            tables.seen[slot], tables.bias[slot] = seen, bias

    def count(self, slot: int, tokens: Sequence[int]) -> None:
        """Add tokens to the reply that the penalties look at."""
        if self._adjusted[slot] and tokens:
            ids = torch.tensor(tokens, dtype=torch.int32).to(self.tables.seen.device)
            self.tables.seen[slot].index_add_(0, ids, torch.full_like(ids, 2))
