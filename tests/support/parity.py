"""Fidelity to a reference, through the public engine."""

from collections.abc import Sequence
from pathlib import Path

import torch

from lanewise import Engine

TOLERANCE = 1e-3


def assert_logits_match(path: Path, tokens: Sequence[int], expected: torch.Tensor) -> None:
    with Engine(str(path), device="cpu", context=256, parallel=1) as engine:
        logits = torch.as_tensor(engine.logits(tokens))
    torch.testing.assert_close(logits, expected, rtol=0, atol=TOLERANCE)
