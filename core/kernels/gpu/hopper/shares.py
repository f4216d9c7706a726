"""How the streamed matmul is cut up. Segments decide its bits; the shares of its programs decide only its speed.

On an H100 these are no faster: `wgmma` at 16 rows, `mma.sync` at 32, rings of under six steps at 16 rows, and a
prefetch of more than 16 MB of the next matrix.
"""

from dataclasses import dataclass
from functools import cache, cached_property

from lanewise.core.kernels.gpu.hopper.readers import READERS, table_bytes
from lanewise.core.kernels.gpu.launch import Chip, cdiv
from lanewise.core.kernels.gpu.planes import STEP
from lanewise.core.kernels.ops import Matrix
from lanewise.core.weights.formats import FLOAT_TYPES

STRIP = 16  # rows of a matrix, which one warp multiplies
MOST_PARTS = 4

_SMALLEST = 1 << 20  # weights; below that a matmul is all latency, and Triton's needs no second launch
_UNSPLIT = 640  # strips, which fill the card without segments
_BRIEF = 256, 16  # with so many strips of so few steps, adding up segments would cost more than they save
_WARPS = 2112  # in a matmul that has segments: 16 on each processor of an H100
_SHORTEST, _MOST = 4, 8  # steps in a segment, and segments
_WIDE = 8  # steps in a segment, below which a wide round's programs would do little but start and end
_MOST_SPLIT_ROWS = 1024  # beyond them, the sums of the segments cost as much as Triton's float16 copy
_STAGES = (8, 6, 5, 4, 3)
_RING_BYTES = 200 << 10
_FIXED_BYTES = 768  # of shared memory, for barriers and the rows' scales
_DECODING = 1024  # a strip's step takes at least as long as so many bytes
_RESTART = 2  # a program's start and end take as long as so many strips


@dataclass(frozen=True)
class Height:
    """The setting of a program that takes so many rows."""

    rows: int
    grouped: bool  # four warps make each dot together, by wgmma
    strips: int  # at the most, as the registers allow

    @cached_property
    def threads(self) -> int:
        """At the most."""
        return 32 * max(map(self.warps_for, range(self.strips + 1)))

    def pairs_in(self, strips: int) -> int:
        """How many warps take two strips: as many as still give a processor's four schedulers even loads."""
        each = cdiv(strips, 4)
        return 0 if self.grouped or each <= 2 else min(each // 2 * 4, strips // 2)

    def warps_for(self, strips: int) -> int:
        """With the warp that fetches the inputs, or its group."""
        return cdiv(strips, 4) * 4 + 4 if self.grouped else strips - self.pairs_in(strips) + 1

    def shared_bytes(self, step_bytes: int, stages: int, table: int) -> int:
        """For a program that reads so many bytes of weights in a step."""
        return stages * (step_bytes + self.rows * 2 * int(STEP.value)) + table + _FIXED_BYTES


_HEIGHTS = (
    Height(8, False, 20),
    Height(16, False, 20),
    Height(32, True, 20),
    Height(64, True, 20),
    Height(96, True, 16),
    Height(128, True, 16),
)


@dataclass(frozen=True)
class Shares:
    height: Height
    strips: tuple[int, ...]  # for each program of each part
    programs: tuple[int, ...]  # of each part, in one segment
    stages: int
    shared_bytes: int

    @property
    def warps(self) -> int:
        """A part's last program may have fewer strips, and so fewer pairs, but never more warps."""
        return max(map(self.height.warps_for, self.strips))


def suits(chip: Chip, weights: Matrix) -> bool:
    """Whether a matrix is cut into segments for this kernel, whichever kernel then runs."""
    readable = len(weights.parts) <= MOST_PARTS and all(part.format in READERS for part in weights.parts)
    return chip.ptx == 90 and readable and weights.whole_rows * weights.columns >= _SMALLEST


def segment_steps(weights: Matrix) -> int:
    """A function of the weights' shape alone, since it orders a sum."""
    steps, strips = cdiv(weights.columns, STEP.value), cdiv(weights.whole_rows, STRIP)
    whole = strips >= _UNSPLIT or (strips >= _BRIEF[0] and steps <= _BRIEF[1])
    return max(cdiv(steps, 1 if whole else min(_WARPS // strips, _MOST)), _SHORTEST)


def segments_of(weights: Matrix) -> int:
    return cdiv(cdiv(weights.columns, STEP.value), segment_steps(weights))


def rows_taken(chip: Chip, weights: Matrix, rows: int) -> int:
    """The widest round, of at most so many rows, in which this kernel is faster than Triton's. It may be 0."""
    if not (chip.runs_cuda and suits(chip, weights)):
        return 0
    if segment_steps(weights) < _WIDE or all(part.format in FLOAT_TYPES for part in weights.parts):
        return min(rows, _HEIGHTS[-1].rows)
    return rows if segments_of(weights) == 1 else min(rows, _MOST_SPLIT_ROWS)


def shares_for(chip: Chip, weights: Matrix, rows: int) -> Shares:
    blocks = cdiv(rows, _HEIGHTS[-1].rows)
    height = next(height for height in _HEIGHTS if rows <= blocks * height.rows)
    parts = tuple((cdiv(part.rows, STRIP), READERS[part.format].slot_bytes) for part in weights.parts)
    copies = blocks * segments_of(weights)
    return _fastest(height, parts, table_bytes(weights), copies, chip.processors, chip.shared_bytes)


@cache
def _fastest(
    height: Height, parts: tuple[tuple[int, int], ...], table: int, copies: int, processors: int, shared: int
) -> Shares:
    """Of all even loads for a program, the one that ends first. `parts` are counts of strips, and their slots' bytes.

    Up to 32 rows a strip costs its bytes, or its decoding if they are few. With more, the tensor cores set the time,
    and all strips cost alike.
    """
    room = shared - height.shared_bytes(0, _STAGES[-1], table)
    slots = [slot for _, slot in parts]
    loads = [max(slot, _DECODING) for slot in slots]
    costs = [load / min(loads) if height.rows <= 32 else 1 for load in loads]
    limits = [min(count, height.strips, room // (_STAGES[-1] * slot)) for count, slot in parts]

    def strips_at(load: float) -> tuple[int, ...]:
        return tuple(min(max(int(load / cost + 1e-6), 1), limit) for cost, limit in zip(costs, limits, strict=True))

    def programs_of(strips: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(cdiv(count, own) for (count, _), own in zip(parts, strips, strict=True))

    def time(strips: tuple[int, ...]) -> tuple[float, int]:
        programs = copies * sum(programs_of(strips))
        load = max(cdiv(own, 4) * 4 * cost for own, cost in zip(strips, costs, strict=True))  # four schedulers
        return cdiv(programs, processors) * (load + _RESTART), -programs if programs <= processors else programs

    best = min((strips_at(count * cost) for cost in costs for count in range(1, height.strips + 1)), key=time)
    wide = height in _HEIGHTS[-2:]  # it serves many row counts, which must not each call for a variant of their own
    step_bytes = max(own * slot for own, slot in zip(limits if wide else best, slots, strict=True))
    most = shared if wide else min(shared, _RING_BYTES)
    fitting = (stages for stages in _STAGES if height.shared_bytes(step_bytes, stages, table) <= most)
    stages = next(fitting, _STAGES[-1])
    alone = shared // 2 + 1024  # or two programs might share a processor while another has none
    return Shares(height, best, programs_of(best), stages, max(height.shared_bytes(step_bytes, stages, table), alone))
