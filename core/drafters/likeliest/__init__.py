"""Finds each row's likeliest tokens on its device, within a recording, so that a drafter's logits are only scratch."""

from torch import Tensor

from lanewise.core.kernels.ops import Ops


def likeliest(ops: Ops, logits: Tensor, count: int, skipped: range = range(0)) -> Tensor:
    """[rows, 2, count]: each row's highest logits in order, and their tokens. Float32 holds any token exactly.

    Ties go to the lower token, and a NaN counts as -inf. The logits have no columns for the `skipped` tokens.
    """
    found = ops.empty(len(logits), 2, min(count, logits.shape[1]))
    ops.own_kernels(__name__).find(ops, logits, skipped, found)
    return found
