"""Seeded inputs, and a tolerance for a result as a whole. The contract bounds each element."""

import torch


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def relative_error(got, expected):
    return float((got.cpu().double() - expected).norm() / expected.norm())


def tolerance(ops):
    """Of a result's norm: a few roundings of the type that the back end multiplies in."""
    return 4 * torch.finfo(torch.float16).eps if ops.kind == "gpu" else 32 * torch.finfo(torch.float32).eps
