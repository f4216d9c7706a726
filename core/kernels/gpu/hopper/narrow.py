"""Launches the narrow matmul.

On an H100 these are no faster: other rings, more room for rows, 2 or 8 strips where there are 4, a prefetch of the next
matrix, and making a lone row's norm or gate in each program, which takes as long as the launch that it saves.
"""

from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.gpu.hopper import readers
from lanewise.core.kernels.gpu.hopper.jobs import NarrowJob
from lanewise.core.kernels.gpu.hopper.parts import parts_of
from lanewise.core.kernels.gpu.hopper.shares import MOST_PARTS, STRIP, segment_steps, suits
from lanewise.core.kernels.gpu.launch import Chip, cdiv
from lanewise.core.kernels.gpu.nvrtc import CudaKernel, CudaLaunch
from lanewise.core.kernels.gpu.planes import STEP
from lanewise.core.kernels.gpu.tiles import segment_columns
from lanewise.core.kernels.ops import Matrix, Operand, Routes

_MOST_ROUTED_ROWS = 192  # beyond them, the router's tiles have more than 16 pairs
_MOST_ROWS, _MOST_BYTES, _MOST_SEGMENTS = 8, 2500 << 10, 8  # of a plain matmul; the others are faster for more
_MOST_WARPS = 16
_STAGES = (6, 4, 3)
_FIXED_BYTES = 256  # of shared memory, for the barrier and the rows' pairs and scales

narrow_matmul = CudaKernel.read("narrow_matmul", "lanewise.core.kernels.gpu.hopper", *readers.SOURCES, "narrow.cu")


@dataclass(frozen=True)
class Room:
    """The bytes of shared memory that a program should take."""

    rings: int
    inputs: int  # rows that do not fit are held a few steps at a time
    least: int = 0  # in all, so that programs do not crowd onto the processors that are free first


_ALONE = Room(44 << 10, 66 << 10, 77 << 10)  # each program has a processor
_SMALL = Room(88 << 10, 66 << 10)  # most or all of a small matrix arrives before its input
_CROWDED = {4: Room(22 << 10, 34 << 10), 8: Room(44 << 10, 17 << 10)}  # by its strips


@dataclass(frozen=True)
class Plan:
    """How a launch is cut up. Only the steps of a segment decide any bits."""

    weights: Matrix
    rows: int  # the most that a program takes
    tiles: int
    segment_steps: int
    strips: int  # of a program
    room: Room

    @property
    def steps(self) -> int:
        return _steps(self.weights)

    @property
    def segments(self) -> int:
        return cdiv(self.steps, self.segment_steps)

    @property
    def warps(self) -> int:
        return self.strips * self.segments

    @property
    def programs(self) -> list[int]:
        """Of each part, for one tile."""
        return [cdiv(part.rows, STRIP * self.strips) for part in self.weights.parts]

    @property
    def whole_rows_bytes(self) -> int:
        return self.rows * (2 * int(STEP.value) * self.steps + 16)

    @property
    def input_bytes(self) -> int:
        return min(self.whole_rows_bytes, self.room.inputs)

    @property
    def stages(self) -> int:
        fitting = (stages for stages in _STAGES if self.warps * self._ring_of(stages) <= self.room.rings)
        return next(fitting, _STAGES[-1])

    @property
    def ring_bytes(self) -> int:
        return self._ring_of(self.stages)

    @property
    def shared_bytes(self) -> int:
        needed = _FIXED_BYTES + readers.table_bytes(self.weights) + self.input_bytes + self.warps * self.ring_bytes
        return max(needed, self.room.least)

    def in_one_wave(self, chip: Chip) -> bool:
        return self.tiles * sum(self.programs) <= chip.processors

    def _ring_of(self, stages: int) -> int:
        slot_bytes = max(readers.READERS[part.format].slot_bytes for part in self.weights.parts)
        return min(stages, self.segment_steps) * slot_bytes


def plan_for_experts(chip: Chip, weights: Matrix, routes: Routes) -> Plan | None:
    """None if Triton's kernel must take them. `weights` are one part of the experts, which have a single segment."""
    lists, tiles = routes.groups
    count, rows = lists.shape
    if rows > _MOST_ROUTED_ROWS or not _reads(chip, weights):
        return None
    shape = weights, min(rows, 16), min(len(tiles) - 1, count * cdiv(rows, 16)), _steps(weights)
    strips = 8 if readers.table_bytes(weights) else 4  # more of them share the cost of a table
    return _in_one_wave(chip, *shape, _ALONE) or Plan(*shape, strips, _CROWDED[strips])


def plan_for_matrix(chip: Chip, weights: Matrix, rows: int) -> Plan | None:
    """None if another kernel is faster. Its segments are those of the kernel that takes the wider rounds."""
    if rows > _MOST_ROWS or not _reads(chip, weights):
        return None
    steps, step_bytes = _steps(weights), 0
    for part in weights.parts:
        step_bytes += cdiv(part.rows, STRIP) * readers.READERS[part.format].slot_bytes
    lengths = {segment_columns(part, steps * STEP.value) // STEP.value for part in weights.parts}
    length, *others = {segment_steps(weights)} if suits(chip, weights) else lengths
    if others or steps * step_bytes > _MOST_BYTES or steps > length * _MOST_SEGMENTS:
        return None
    plan = _in_one_wave(chip, weights, rows, 1, length, _SMALL)
    return plan if plan and plan.input_bytes == plan.whole_rows_bytes else None


def matmul(chip: Chip, plan: Plan, x: Operand, residual: Tensor | None, out: Tensor) -> None:
    job = NarrowJob(rows=len(out), fan=1)
    if residual is not None:
        job.residual, job.residual_stride = residual.data_ptr(), residual.stride(0)
    _launch(chip, plan, job, x, out)


def expert_matmul(chip: Chip, plan: Plan, x: Operand, routes: Routes, out: Tensor) -> None:
    (lists, tiles), scales = routes.groups, plan.weights.parts[0].expert_scales
    job = NarrowJob(
        chosen=routes.experts.data_ptr(), lists=lists.data_ptr(), tiles=tiles.data_ptr(),
        expert_scales=None if scales is None else scales.data_ptr(),
        rows=lists.shape[1], fan=len(out) // len(x.values), routed=chip.settled(routes.launches),
    )  # fmt: skip
    _launch(chip, plan, job, x, out)


def _steps(weights: Matrix) -> int:
    return cdiv(weights.columns, STEP.value)


def _reads(chip: Chip, weights: Matrix) -> bool:
    readable = len(weights.parts) <= MOST_PARTS and all(part.format in readers.READERS for part in weights.parts)
    return readable and chip.runs_cuda


def _in_one_wave(chip: Chip, weights: Matrix, rows: int, tiles: int, length: int, room: Room) -> Plan | None:
    """The smallest programs of which each can have a processor."""
    plans = (Plan(weights, rows, tiles, length, strips, room) for strips in range(1, _MOST_WARPS + 1))
    plan = next((plan for plan in plans if plan.in_one_wave(chip)), None)
    return plan if plan and plan.warps <= _MOST_WARPS and plan.shared_bytes <= chip.shared_bytes else None


def _launch(chip: Chip, plan: Plan, job: NarrowJob, x: Operand, out: Tensor) -> None:
    assert x.scales is not None
    job.parts = parts_of(plan.weights, [plan.strips] * len(plan.programs), plan.programs)
    job.x, job.row_scales = x.values.data_ptr(), x.scales.data_ptr()
    job.out, job.out_stride = out.data_ptr(), out.stride(0)
    job.steps, job.segment_steps, job.segments, job.warps = plan.steps, plan.segment_steps, plan.segments, plan.warps
    job.input_bytes, job.ring_bytes = plan.input_bytes, plan.ring_bytes
    job.early = chip.settled(x.launches) and plan.in_one_wave(chip)  # or its last warp would take another's place

    height = 1 if plan.rows == 1 else cdiv(plan.rows, 8) * 8
    constants = readers.constants(plan.weights) | {"STAGES": plan.stages, "ROWS": height}
    grid, warps = (sum(plan.programs), plan.tiles, 1), plan.warps + job.early
    chip.cuda(CudaLaunch(narrow_matmul, tuple(constants.items()), grid, warps, plan.shared_bytes, (job,)))
