"""Launches the CUDA C++ form of the DeltaNet recurrence, which takes every round of the models that it suits."""

from ctypes import Structure, c_int, c_int64, c_void_p

from torch import Tensor

from lanewise.core.kernels.gpu.launch import Chip
from lanewise.core.kernels.gpu.nvrtc import CudaKernel, CudaLaunch
from lanewise.core.kernels.layout import Layout
from lanewise.core.state.kinds import Pool
from lanewise.families.qwen35.kernels.interface import CHUNK, Delta

_SIZE, _VALUES = 128, 16  # of a head, and of a warp
_BUFFERS = 4  # of chunks, and of states
_MOST_HEADS = 5  # to a key head, whose buffers fit a processor
_SCHEDULERS = 4  # of a processor. A warp keeps one busy, so no more are launched: a program takes windows in turn
_LAYOUT = (
    *("window_firsts", "window_sizes", "window_certain", "window_behind"),
    *("slots", "positions", "depths", "lineages", "run_ends", "ancestors"),
)

delta_recur = CudaKernel.read("delta_recur", "lanewise.families.qwen35.kernels", "recurrence.cu")


class _Job(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("steps", "trail", "out", "states", *_LAYOUT)),
        ("trail_base", c_int64),
        *((name, c_int) for name in ("trail_span", "width", "windows")),
    )


def suits(chip: Chip, delta: Delta) -> bool:
    return chip.runs_cuda and delta.size == _SIZE and delta.value_heads // delta.key_heads <= _MOST_HEADS


def recur(chip: Chip, steps: Tensor, delta: Delta, recurrence: Pool, trail: Pool, layout: Layout, out: Tensor) -> None:
    tensors = steps, trail.data, out, recurrence.data
    pointers = [tensor.data_ptr() for tensor in (*tensors, *(getattr(layout, name) for name in _LAYOUT))]
    windows, heads = len(layout.window_firsts), delta.value_heads // delta.key_heads
    job = _Job(*pointers, trail.base, trail.span, delta.step_width, windows)
    resident = max(_SCHEDULERS // (heads + 1), 1)
    together = resident * chip.processors * _VALUES // (_SIZE * delta.key_heads)
    grid = _SIZE // _VALUES, delta.key_heads, max(min(windows, together), 1)
    crowding = chip.shared_bytes // (resident + 1)  # so that no processor takes another program, and holds up the rest
    chip.cuda(CudaLaunch(delta_recur, (("HEADS", heads),), grid, heads + 1, max(_stage_bytes(heads), crowding), (job,)))


def _stage_bytes(heads: int) -> int:
    """The size of the kernel's `Stage`: states, steps and a barrier for each buffer, and the overlaps."""
    step = 2 * _SIZE + heads * (_VALUES + 8) + 4
    return 4 * (_BUFFERS * (heads * _VALUES * _SIZE + CHUNK * step + 2) + 2 * CHUNK**2)
