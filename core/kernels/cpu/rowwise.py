"""Kernels whose task is one row. It reads no other, so its bits cannot depend on them."""

from lanewise.core.kernels.cpu.arrays import Array
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import copy, read, rms_norm, silu, write
from lanewise.core.kernels.cpu.vectors import LANES


@Kernel
def norm(row: int, x: Array, weight: Array, eps: float, out: Array) -> None:
    rms_norm(x[row], weight, eps, out[row])


@Kernel
def swiglu(row: int, gate: Array, up: Array, out: Array) -> None:
    for start in range(0, out.shape[1], LANES):
        write(out[row], start, silu(read(gate[row], start, 0.0)) * read(up[row], start, 0.0))


@Kernel
def take(row: int, x: Array, rows: Array, out: Array) -> None:
    copy(x[rows[row]], out[row])


@Kernel
def move(layer: int, data: Array, moves: Array) -> None:
    for pair in range(moves[0]):
        copy(data[layer, moves[1 + 2 * pair]], data[layer, moves[2 + 2 * pair]])
