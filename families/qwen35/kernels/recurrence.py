"""Launches the CUDA C++ form of the DeltaNet recurrence, which takes every round of the models that it suits."""

from ctypes import Structure, c_int, c_int64, c_void_p

from torch import Tensor

from lanewise.core.kernels.gpu.launch import Chip
from lanewise.core.kernels.gpu.nvrtc import CudaKernel, CudaLaunch
from lanewise.core.kernels.layout import Layout
from lanewise.core.state.kinds import Pool
from lanewise.families.qwen35.kernels.interface import Delta

_SIZE, _VALUES = 128, 16  # of a head, and of a program
_RESIDENT = 3  # programs on a processor. No more are launched: each takes several windows in turn
_SHARED_BYTES = 72 << 10  # twice what it uses, so that no processor takes a fourth program and holds up the rest
_LAYOUT = (
    *("window_firsts", "window_sizes", "window_certain", "window_behind"),
    *("slots", "positions", "depths", "lineages", "run_ends", "ancestors"),
)

delta_recur = CudaKernel.read("delta_recur", "lanewise.families.qwen35.kernels", "recurrence.cu")


class _Job(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("steps", "trail", "out", "states", *_LAYOUT)),
        ("trail_base", c_int64),
        *((name, c_int) for name in ("trail_span", "key_heads", "width", "windows")),
    )


def suits(chip: Chip, delta: Delta) -> bool:
    return chip.runs_cuda and delta.size == _SIZE


def recur(chip: Chip, steps: Tensor, delta: Delta, recurrence: Pool, trail: Pool, layout: Layout, out: Tensor) -> None:
    tensors = steps, trail.data, out, recurrence.data
    pointers = [tensor.data_ptr() for tensor in (*tensors, *(getattr(layout, name) for name in _LAYOUT))]
    job = _Job(*pointers, trail.base, trail.span, delta.key_heads, delta.step_width, len(layout.window_firsts))
    together = _RESIDENT * chip.processors * _VALUES // (_SIZE * delta.value_heads)
    grid = _SIZE // _VALUES, delta.value_heads, max(min(len(layout.window_firsts), together), 1)
    chip.cuda(CudaLaunch(delta_recur, (), grid, 4, _SHARED_BYTES, (job,)))
