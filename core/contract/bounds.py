"""Error bounds, from the types and the length of the sum. Each is for one element, and holds for any order."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from lanewise.core.contract.rigs import Rig

N = TypeVar("N", float, Tensor)

STEP = 2.0**-23  # one float32 operation: a whole unit in the last place, since tensor cores truncate
CALL = 4  # steps for a division, or for a function such as exp at an exact argument
HALF = 2.0**-11  # rounding to float16
HALF_FLOOR = 2.0**-25  # the same among its subnormals, as an absolute error
SCALED_FLOOR = HALF_FLOOR / 2**14  # and as a share of the largest value, once a scale has put that above 2 ** 14
ROUNDED_BLOCK = 32  # values that share a power of two as 16-bit integers
INTEGER = 2.0**-15 * (1 + 2.0**-13)  # rounding to those, as a share of the block's largest value
FLUSHED = 2.0**-120  # what float32 can lose near its own subnormals


@dataclass(frozen=True, eq=False)
class Expected:
    """The reference's results, float64 [rows, n], and how far each may be missed."""

    values: Tensor
    errors: Tensor
    loose: bool = False  # the stated rule: any non-finite value may stand for any other
    columns: Tensor | None = None  # of the results, where these are a sample; otherwise the first n


def steps(count: N) -> N:
    """The relative error of so many float32 operations in a row: Higham's gamma."""
    return count * STEP / (1 - count * STEP)


def sigmoid_steps(x: Tensor) -> Tensor:
    """Of sigmoid or SiLU. Scaling exp's argument to base 2 costs a step for each unit of it."""
    return x.double().abs().nan_to_num(0, 0, 0).clamp(max=128) + 2 * CALL


def norm_steps(terms: int) -> int:
    """Of an RMS norm with a weight, if its sum rounds so many times. The root halves the sum's error."""
    return terms // 2 + 2 * CALL + 3


def operand(rig: Rig, values: Tensor, count: Tensor | float = 0.0) -> Expected:
    """Rows that took `count` steps and then became an operand, which on a GPU is float16 under a scale for each."""
    errors = values.abs() * steps(torch.as_tensor(count, dtype=torch.float64)) + FLUSHED
    if rig.halves:
        errors += (values.abs() + errors) * HALF + values.abs().amax(1, keepdim=True) * SCALED_FLOOR
    return Expected(values, errors)


def as_integers(rows: Tensor, parts: int) -> Tensor:
    """The errors of rows that are kept as the sum of so many parts, each of 16-bit integers."""
    peaks = rows.abs().unflatten(1, (-1, ROUNDED_BLOCK)).amax(2).repeat_interleave(ROUNDED_BLOCK, 1)
    return torch.minimum(rows.abs(), peaks * INTEGER**parts)


def exact(values: Tensor) -> Expected:
    return Expected(values.double(), torch.zeros_like(values, dtype=torch.float64))
