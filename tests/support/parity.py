"""Fidelity to a reference, through the public engine."""

from collections.abc import Sequence
from pathlib import Path

import torch

from lanewise import Engine

TOLERANCE = 1e-3


def logits_of(path: Path, tokens: Sequence[int]) -> torch.Tensor:
    with Engine(str(path), device="cpu", context=256, parallel=1, no_drafts=True) as engine:
        return torch.as_tensor(engine.logits(tokens))


def assert_logits_match(path: Path, tokens: Sequence[int], expected: torch.Tensor) -> None:
    torch.testing.assert_close(logits_of(path, tokens), expected, rtol=0, atol=TOLERANCE)
