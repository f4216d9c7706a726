"""Kernels whose task is one row. It reads no other, so its bits cannot depend on them."""

from lanewise.core.kernels.cpu.arrays import Array
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import at_most, capped, copy, gelu, lane_sum, read, rms_norm, sigmoid, silu, write
from lanewise.core.kernels.cpu.vectors import LANES, fma, load, splat, store


@Kernel
def norm(row: int, x: Array, weight: Array, eps: float, out: Array) -> None:
    rms_norm(x[row], weight, eps, out[row])


@Kernel
def add_norm(row: int, residual: Array, x: Array, weight: Array, eps: float, scale: Array, out: Array) -> None:
    """`scale` is empty if there is none."""
    result, factor = out[row], scale[0] if len(scale) else 1.0
    rms_norm(x[row], weight, eps, result)
    for at in range(0, out.shape[1], LANES):
        write(result, at, (read(residual[row], at, 0.0) + read(result, at, 0.0)) * factor)


@Kernel
def add(row: int, x: Array, y: Array, out: Array) -> None:
    for at in range(0, out.shape[1], LANES):
        write(out[row], at, read(x[row], at, 0.0) + read(y[row], at, 0.0))


@Kernel
def deflect(row: int, x: Array, direction: Array, scale: float, out: Array) -> None:
    products = splat(0.0, LANES)
    for at in range(0, len(direction), LANES):
        products = fma(read(x[row], at, 0.0), read(direction, at, 0.0), products)
    amount = -scale * lane_sum(products)
    for at in range(0, len(direction), LANES):
        write(out[row], at, fma(read(direction, at, 0.0), amount, read(x[row], at, 0.0)))


@Kernel
def soft_cap(row: int, x: Array, cap: float, out: Array) -> None:
    for at in range(0, out.shape[1], LANES):
        write(out[row], at, capped(read(x[row], at, 0.0), cap))


@Kernel
def geglu(row: int, gate: Array, up: Array, out: Array) -> None:
    for at in range(0, out.shape[1], LANES):
        write(out[row], at, gelu(read(gate[row], at, 0.0)) * read(up[row], at, 0.0))


@Kernel
def swiglu(row: int, gate: Array, up: Array, out: Array) -> None:
    for start in range(0, out.shape[1], LANES):
        write(out[row], start, silu(read(gate[row], start, 0.0)) * read(up[row], start, 0.0))


@Kernel
def clamped_swiglu(row: int, gate: Array, up: Array, limit: float, out: Array) -> None:
    for at in range(0, out.shape[1], LANES):
        clipped = -at_most(-at_most(read(up[row], at, 0.0), limit), limit)
        write(out[row], at, silu(at_most(read(gate[row], at, 0.0), limit)) * clipped)


@Kernel
def sigmoid_gate(row: int, x: Array, gate: Array, out: Array) -> None:
    _, heads, size = gate.shape
    for head in range(heads):
        for at in range(0, size, LANES):
            column = head * size + at
            store(out[row], column, load(x[row], column, LANES) * sigmoid(load(gate[row, head], at, LANES)))


@Kernel
def convolve(
    row: int, x: Array, taps: Array, changes: Array, depths: Array, adds: bool, residual: Array, out: Array
) -> None:
    """The exception: it also reads the rows before it in its own window."""
    width = out.shape[1]
    group = width // changes.shape[2]
    for column in range(width):
        out[row, column] = residual[row, column] if adds else 0.0
    for lag in range(min(len(taps), depths[row] + 1)):
        for index in range(changes.shape[2]):
            for column in range(index * group, (index + 1) * group):
                out[row, column] += (taps[lag, column] + changes[row, lag, index]) * x[row - lag, column]


@Kernel
def take(row: int, x: Array, rows: Array, out: Array) -> None:
    copy(x[rows[row]], out[row])


@Kernel
def move(layer: int, data: Array, moves: Array) -> None:
    for pair in range(moves[0]):
        copy(data[layer, moves[1 + 2 * pair]], data[layer, moves[2 + 2 * pair]])
