"""Launches the streamed matmul, once for all parts of a matrix."""

from collections.abc import Iterator

from torch import Tensor

from lanewise.core.kernels.gpu.hopper.jobs import MOST_AHEAD, Ahead, Job
from lanewise.core.kernels.gpu.hopper.shares import READERS, segment_steps, segments_of, shares_for
from lanewise.core.kernels.gpu.launch import Chip, cdiv
from lanewise.core.kernels.gpu.nvrtc import Boxes, CudaKernel, CudaLaunch
from lanewise.core.kernels.gpu.planes import STEP
from lanewise.core.kernels.ops import Matrix, Operand

_LARGE = 17 << 20  # bytes of weights, from which a matmul waits on the memory's speed more than on its latency
_AHEAD_BYTES = 4 << 20, 16 << 20  # of the next matrix, after a small one and a large one; more holds up what is between

stream_matmul = CudaKernel.read("stream_matmul", "lanewise.core.kernels.gpu.hopper", "decoders.cuh", "matmul.cu")


def matmul(
    chip: Chip, x: Operand, weights: Matrix, residual: Tensor | None, out: Tensor, following: Matrix | None
) -> None:
    """`out` is [segments, rows, outputs]. With several segments it gets their bare sums, and no residual.

    As it ends, it brings the start of the `following` matrix into the cache.
    """
    assert x.scales is not None
    segments, rows, outputs = out.shape
    shares = shares_for(chip, weights, rows)
    large = _bytes(weights) >= _LARGE
    job = Job(
        row_scales=x.scales.data_ptr(), out=out.data_ptr(), out_stride=outputs, rows=rows,
        steps=x.values.shape[1] // STEP.value, segment_steps=segment_steps(weights), early=chip.settled(x.launches),
        paced=large,
    )  # fmt: skip
    if residual is not None:
        job.residual, job.residual_stride = residual.data_ptr(), residual.stride(0)
    for index, (own, part) in enumerate(zip(job.parts, weights.parts, strict=False)):
        own.planes[: len(part.tensors)] = [plane.data_ptr() for plane in part.tensors]
        own.first_output, own.outputs = sum(earlier.rows for earlier in weights.parts[:index]), part.rows
        own.first_program, own.strips, own.scale = sum(shares.programs[:index]), shares.strips[index], part.scale
        own.pairs = shares.height.pairs_in(own.strips)
    if following:
        starts = list(_starts(following, _AHEAD_BYTES[large]))[:MOST_AHEAD]
        job.ahead[: len(starts)] = starts

    height = shares.height
    constants = {
        "FORMATS": ", ".join(READERS[part.format].name for part in weights.parts),
        "ROWS": height.rows,
        "GROUPED": int(height.grouped),
        "STAGES": shares.stages,
        "THREADS": height.threads,
    }
    grid, arguments = (cdiv(rows, height.rows), sum(shares.programs), segments), (Boxes(x.values, height.rows), job)
    chip.cuda(CudaLaunch(stream_matmul, tuple(constants.items()), grid, shares.warps, shares.shared_bytes, arguments))


def _bytes(weights: Matrix) -> int:
    return sum(plane.nbytes for part in weights.parts for plane in part.tensors)


def _starts(weights: Matrix, nbytes: int) -> Iterator[Ahead]:
    """About so many bytes that a matmul with these weights reads first: some steps of each segment, in every plane."""
    steps, length, segments = cdiv(weights.columns, STEP.value), segment_steps(weights), segments_of(weights)
    count = min(round(nbytes * steps / segments / _bytes(weights)), length)
    for plane in (plane for part in weights.parts for plane in part.tensors if count):
        tile_bytes = plane.nbytes // len(plane)
        step_bytes = tile_bytes // steps
        yield Ahead(plane.data_ptr(), len(plane), tile_bytes, segments, length * step_bytes, count * step_bytes)
