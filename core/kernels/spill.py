"""Moves weights that a GPU has no room for to pinned host memory, where the same kernels read them over the bus."""

import mmap
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor

from lanewise.core.errors import SetupError
from lanewise.core.kernels.cgroups import memory_left

T = TypeVar("T")

_HOST_RESERVE = 2 << 30  # pinned memory cannot be swapped out, so the system must be left some
_PORTABLE_AND_MAPPED = 3


@dataclass(eq=False)
class _Offer:
    tensors: Sequence[Tensor]
    traffic: float  # the share of them that a row reads
    moved: bool = False

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class Spill:
    """Tensors move in place, so all moves must come before anything is recorded."""

    def __init__(self) -> None:
        self._offers: weakref.WeakKeyDictionary[object, _Offer] = weakref.WeakKeyDictionary()

    def offer(self, owner: object, tensors: Sequence[Tensor], traffic: float) -> None:
        """They may move for as long as their owner lives. Those with the least traffic go first."""
        self._offers.setdefault(owner, _Offer(tensors, traffic))

    def nbytes(self, moved: bool) -> tuple[int, int]:
        """Of what has moved, or still can: tables, which have no traffic to speak of, and experts."""
        offers = [offer for offer in self._offers.values() if offer.moved == moved]
        tables = sum(offer.nbytes for offer in offers if not offer.traffic)
        return tables, sum(offer.nbytes for offer in offers) - tables

    def move(self, nbytes: int) -> bool:
        """Move so much, or all that is left. Tells whether there was anything."""
        waiting = [offer for offer in self._offers.values() if offer.tensors and not offer.moved]
        for offer in sorted(waiting, key=lambda offer: offer.traffic):
            if nbytes <= 0:
                break
            if offer.nbytes > host_bytes() - _HOST_RESERVE:
                raise SetupError(
                    "the weights that do not fit on the GPU do not fit in host memory either; "
                    "free some memory, or use a smaller file"
                )
            for tensor in offer.tensors:
                tensor.data = pinned(tensor)
            offer.moved = True
            nbytes -= offer.nbytes
        return bool(waiting)

    def with_room(self, work: Callable[[], T]) -> T:
        """For as long as `work` runs out of memory, move something and try again."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if not self.move(1):
                    raise


def host_bytes() -> int:
    """What the host, and the container if there is one, can still give, the file cache included."""
    return int(min(psutil.virtual_memory().available, memory_left()))


def pinned(tensor: Tensor) -> Tensor:
    """A copy in pinned memory."""
    if (pages := pinned_bytes(tensor.nbytes, tensor.device)) is None:
        raise SetupError("host memory could not be pinned for what does not fit on the GPU")
    return pages.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def pinned_bytes(count: int, device: torch.device) -> Tensor | None:
    """Whole pages of their own, if the system allows. torch's pinned memory would round up to a power of two."""
    runtime, size = torch.cuda.cudart(), -(-count // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.empty(size + mmap.PAGESIZE, np.uint8)
    pages = memory[-memory.ctypes.data % mmap.PAGESIZE :]
    pages[:: mmap.PAGESIZE] = 0  # or the driver would fault them in, and hold up every launch meanwhile
    with torch.cuda.device(device):
        if int(runtime.cudaHostRegister(pages.ctypes.data, size, _PORTABLE_AND_MAPPED)):
            return None
    weakref.finalize(memory, runtime.cudaHostUnregister, pages.ctypes.data).atexit = False
    return torch.from_numpy(pages[:count])
