"""Small tables on their way between the host and a device."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 4  # values; Triton compiles a kernel again for a pointer that is not on 16 bytes


class Staging:
    """Named int32 vectors that reach the device in one copy, always at the same addresses."""

    def __init__(self, sizes: Mapping[str, int], device: torch.device, blanks: Mapping[str, int] | None = None) -> None:
        spans, end = {}, 0
        for name, size in sizes.items():
            spans[name] = slice(end, end + size)
            end += -(-size // _ALIGNMENT) * _ALIGNMENT
        self._host = torch.zeros(end, dtype=torch.int32)
        self._device = self._host.to(device)
        self.host = {name: self._host.numpy()[span] for name, span in spans.items()}
        self.device = {name: self._device[span] for name, span in spans.items()}
        for name, blank in (blanks or {}).items():
            self.host[name][:] = blank
        self._whole, self._blank = self._host.numpy(), self._host.numpy().copy()

    def clear(self) -> None:
        """Each vector holds its blank again, which is 0 unless another was given."""
        self._whole[:] = self._blank

    def dump(self) -> bytes:
        return self._whole.tobytes()

    def load(self, dump: bytes) -> None:
        """Take the values of another with the same sizes."""
        self._whole[:] = np.frombuffer(dump, np.int32)

    def upload(self) -> None:
        """The host's side is not pinned, so the driver has read it by the time this returns."""
        if self._device is not self._host:
            self._device.copy_(self._host, non_blocking=True)


class Download:
    """Copies tensors to the host once the work before it is done. Waiting for it is no wait for later work."""

    def __init__(self, *tensors: Tensor) -> None:
        self._arrays = [tensor.to("cpu", non_blocking=True).numpy() for tensor in tensors]
        self._arrival = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    @property
    def arrived(self) -> bool:
        return not self._arrival or bool(self._arrival.query())

    def wait(self) -> list[np.ndarray]:
        if self._arrival:
            self._arrival.synchronize()
        return self._arrays
