"""The GPU back end in Triton's interpreter, which checks indexing but not bits."""

from dataclasses import fields, is_dataclass

import torch
from triton.runtime import interpreter

from lanewise.core.kernels.gpu import GpuOps
from lanewise.core.kernels.gpu.launch import Chip

_patch_tensor = interpreter._patch_lang_tensor


def _patch_with_index(tensor, scope):
    """Triton 3.6 calls `int` on an array of one value, which NumPy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


interpreter._patch_lang_tensor = _patch_with_index


class InterpretedOps(GpuOps):
    def __init__(self):
        super().__init__(torch.device("cpu"), Chip(ptx=0, processors=2, shared_bytes=100 << 10))

    def record(self, work):
        result = work()
        return result, lambda: _refill(result, work())


def _refill(old, new):
    if isinstance(old, torch.Tensor):
        old.copy_(new)
    elif isinstance(old, list):
        for pair in zip(old, new, strict=True):
            _refill(*pair)
    elif is_dataclass(old):
        for field in fields(old):
            _refill(getattr(old, field.name), getattr(new, field.name))
