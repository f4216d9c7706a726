"""Bounds the memory that a network takes beside its weights: its state, its recordings and its widest round."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from lanewise.core.kernels.ops import Matrix, Ops
from lanewise.core.memory.extents import extents
from lanewise.core.memory.plan import Memory
from lanewise.core.model import Model, Stage, matrices_of
from lanewise.core.state.kinds import Kind
from lanewise.core.state.limits import WIDE_OUTPUTS, Limits

_WIDE_VALUES = 24 << 20  # in and out of the widest matrix of a wide recording


def wide_buckets(model: Model, limits: Limits) -> list[int]:
    """The row counts past the back end's own buckets at which a target's rounds are recorded.

    A large model has few: they would take much memory, and its rounds soon outlast the host's launches. They follow the
    whole matrices, so all ranks have the same.
    """
    widest = max(matrix.products * (matrix.whole_rows + matrix.columns) for matrix in matrices_of(model.blocks))
    return [rows for rows in limits.recorded_of(model.ops.wide_buckets) if rows * widest <= _WIDE_VALUES]


def stage_memory(stage: Stage, taps: Collection[int], limits: Limits, stages: Sequence[Stage] = ()) -> Memory:
    """The memory of one of the target's `stages`. Its trails have room for as many notes as any of them needs.

    Beside its network: what it takes in and hands on, and in the last the sampler's tables, copies of the logits,
    and the rows that each recording keeps for scoring. Scored rows take turns in the room for a round's logits.
    Logits from before a soft cap are freed before the draw needs its scratch, unless a recording keeps them.
    `taps` are those of a drafter on another device. No layer passes on more than its widest matrix takes in.
    """
    model, ops, state = stage.model, stage.model.ops, [*stage.state.values()]
    state += [replace(kind, layers=()) for other in stages for kind in other.state.values()]
    recorded, matrices = sum(limits.recorded_of(ops.buckets)), matrices_of(stage.blocks)
    handed = (not stage.first) + (not stage.last) + sum(layer in stage.layers for layer in taps)
    wide, row_bytes = wide_buckets(model, limits), 4 * max(matrix.columns for matrix in matrices)
    own = Memory(0, row_bytes * (handed * (limits.rows + recorded) + (handed + stage.last) * sum(wide)))
    if not stage.last:
        return own + network_memory(ops, state, matrices, None, limits, 0, wide)
    network = network_memory(ops, state, matrices, model.output, limits, recorded + WIDE_OUTPUTS * len(wide), wide)
    copies = limits.outputs if ops.shares_scratch else 2 * limits.outputs + 3 * recorded
    kept = model.output.columns * recorded * ops.shares_scratch  # other recordings keep every activation
    # A drafter takes a round's taps while that round's logits are still there, so their room does not pass.
    logits = 4 * limits.outputs * model.vocab
    own += Memory(8 * limits.streams * model.vocab, 4 * (copies + 2) * model.vocab + 4 * kept + logits)
    return own + replace(network, passing_bytes=network.passing_bytes - logits)


def network_memory(
    ops: Ops,
    state: Sequence[Kind],
    matrices: Sequence[Matrix],
    head: Matrix | None,
    limits: Limits,
    kept_logits: int,
    wide: Sequence[int] = (),
) -> Memory:
    """The memory of a network whose recordings keep so many rows of logits between them."""
    pools = extents(state, limits, ops.cache_type)
    entries = sum(len(kind.layers) * kind.width * extent.entries * extent.dtype.itemsize for kind, extent in pools)
    widths = [matrix.products * (_product_width(matrix) + _input_width(matrix)) for matrix in matrices]
    buckets, vocab = limits.recorded_of(ops.buckets), head.whole_rows if head else 0
    gathering = _product_width(head) - vocab if head else 0  # beside the logits, while they are made
    shapes = {(type(m), *((p.format, p.rows, p.columns) for p in m.parts)): m for m in matrices}.values()

    def scratch(rows: int, outputs: int) -> int:
        return max(ops.scratch_bytes(head, outputs) if head else 0, *(ops.scratch_bytes(m, rows) for m in shapes))

    # Graphs share and reuse their activations. A CPU recording holds on to those of every layer.
    every = [*buckets, *wide]
    recorded = 2 * max(widths) * max(every) if ops.shares_scratch else sum(widths) * sum(every)
    recorded += gathering * (max(buckets) if ops.shares_scratch else sum(buckets))
    held = 4 * (recorded + kept_logits * vocab) + scratch(max(every), max(buckets))
    widest = 2 * max(widths) * limits.rows + limits.outputs * (vocab + gathering)
    return Memory(entries, held, 4 * widest + max(scratch(limits.rows, limits.outputs), ops.attention_bytes))


def _product_width(matrix: Matrix) -> int:
    """The values that a row of a product takes. One that ranks gather is sent, received, and put in order."""
    return 2 * (matrix.rows + matrix.whole_rows) if matrix.gather else matrix.rows


def _input_width(matrix: Matrix) -> int:
    return matrix.columns * (3 if matrix.gather and matrix.gather.inputs else 1)
