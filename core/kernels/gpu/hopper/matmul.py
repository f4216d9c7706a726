"""Launches the streamed matmul, once for all parts of a matrix."""

from torch import Tensor

from lanewise.core.kernels.gpu.hopper import readers
from lanewise.core.kernels.gpu.hopper.jobs import Job
from lanewise.core.kernels.gpu.hopper.parts import bytes_of, parts_of, starts_of
from lanewise.core.kernels.gpu.hopper.shares import segment_steps, shares_for
from lanewise.core.kernels.gpu.launch import Chip, cdiv
from lanewise.core.kernels.gpu.nvrtc import Boxes, CudaKernel, CudaLaunch
from lanewise.core.kernels.gpu.planes import STEP
from lanewise.core.kernels.ops import Matrix, Operand

_LARGE = 17 << 20  # bytes of weights, from which a matmul waits on the memory's speed more than on its latency
_AHEAD_BYTES = 4 << 20, 16 << 20  # of the next matrix, after a small one and a large one; more holds up what is between

stream_matmul = CudaKernel.read("stream_matmul", "lanewise.core.kernels.gpu.hopper", *readers.SOURCES, "matmul.cu")


def matmul(
    chip: Chip, x: Operand, weights: Matrix, residual: Tensor | None, out: Tensor, following: Matrix | None
) -> None:
    """`out` is [segments, rows, outputs]. With several segments it gets their bare sums, and no residual.

    As it ends, it brings the start of the `following` matrix into the cache.
    """
    assert x.scales is not None
    segments, rows, outputs = out.shape
    shares = shares_for(chip, weights, rows)
    large = bytes_of(weights) >= _LARGE
    job = Job(
        parts=parts_of(weights, shares.strips, shares.programs), ahead=starts_of(following, _AHEAD_BYTES[large]),
        row_scales=x.scales.data_ptr(), out=out.data_ptr(), out_stride=outputs, rows=rows,
        steps=x.values.shape[1] // STEP.value, segment_steps=segment_steps(weights), early=chip.settled(x.launches),
        paced=large,
    )  # fmt: skip
    if residual is not None:
        job.residual, job.residual_stride = residual.data_ptr(), residual.stride(0)
    for part in job.parts:
        part.pairs = shares.height.pairs_in(part.strips)

    height = shares.height
    constants = readers.constants(weights) | {
        "ROWS": height.rows,
        "GROUPED": int(height.grouped),
        "STAGES": shares.stages,
        "THREADS": height.threads,
    }
    grid, arguments = (cdiv(rows, height.rows), sum(shares.programs), segments), (Boxes(x.values, height.rows), job)
    chip.cuda(CudaLaunch(stream_matmul, tuple(constants.items()), grid, shares.warps, shares.shared_bytes, arguments))
