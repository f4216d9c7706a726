"""Cuts a matmul into tasks: each takes some panels, with all the rows that meet them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lanewise.core.kernels.cpu.arrays import Array, local
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import read, write
from lanewise.core.kernels.cpu.panels import PANEL
from lanewise.core.kernels.cpu.vectors import LANES, load, splat, store

AHEAD_BYTES = 6144  # how far requests for weights run ahead of the block in use


class Product(NamedTuple):
    """Multiplies one panel by some rows of x."""

    function: Callable[[Array, Any, Array, int, Array], None]  # of the panel, x, the rows, their count, and zeroed sums
    height: int  # the last row is repeated until the count is a multiple of this
    batch: int  # the most rows at a time


class Tile(NamedTuple):
    """The sums that stay in registers: `lanes` outputs for each of `height` rows."""

    height: int
    lanes: int


@dataclass(frozen=True, eq=False)
class Groups:
    """Which rows of the result each expert has. A plain matrix is one expert that has them all."""

    order: Tensor  # int32: the rows, group by group
    table: Tensor  # int32 [1 + groups, 3]: first their count, then each one's expert, first place in the order and size


@cache
def one_group(rows: int) -> Groups:
    return Groups(torch.arange(rows, dtype=torch.int32), torch.tensor([[1, 0, 0], [0, 0, rows]], dtype=torch.int32))


@cache
def over_panels(product: Product) -> Kernel:
    multiply, height, batch = product

    @Kernel
    def matmul(
        task: int, tasks: int, x: Any, fan: int, panels: Array, factor: float, expert_scales: Array, adds: bool,
        residual: Array, by: Groups, out: Array,
    ) -> None:  # fmt: skip
        """A row of x serves `fan` rows of the result. `expert_scales` is empty if there are none."""
        sums, sources = local(np.float32, batch, PANEL), local(np.int64, batch)
        each, table = (out.shape[1] + PANEL - 1) // PANEL, by.table
        jobs = int(table[0, 0]) * each
        for job in range(task * jobs // tasks, (task + 1) * jobs // tasks):
            entry, index = 1 + job // each, job % each
            expert, first, end = int(table[entry, 0]), int(table[entry, 1]), int(table[entry, 1] + table[entry, 2])
            own = factor * expert_scales[expert] if len(expert_scales) else factor
            for top in range(first, end, batch):
                rows = min(batch, end - top)
                for row in range((rows + height - 1) // height * height):
                    sources[row] = by.order[min(top + row, end - 1)] // fan
                    store(sums[row], 0, splat(0.0, PANEL))
                multiply(panels[expert * each + index], x, sources, rows, sums)
                for row in range(rows):
                    at = int(by.order[top + row])
                    _finish(sums[row], own, index * PANEL, adds, residual[at], out[at])

    return matmul


@inline
def _finish(sums: Array, factor: float, first: int, adds: bool, residual: Array, out: Array) -> None:
    for start in range(0, PANEL, LANES):
        result = load(sums, start, LANES) * factor
        if adds:
            result += read(residual, first + start, 0.0)
        write(out, first + start, result)
