"""A GPU's memory: how much of it is free, and the cap on what this process takes."""

import gc
import os
import weakref

import torch

from lanewise.core.kernels.spill import host_bytes

KERNEL_BYTES = 192 << 20  # what the driver takes, outside torch's allocator, as kernels load and graphs are made

_CONTEXT_BYTES = 384 << 20
_STACK_BYTES = 2 << 20  # in the context, for the threads of each processor
_ALLOCATOR_SETTINGS = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}

_fractions: dict[object, tuple[torch.device, float]] = {}  # of the capped cards that are alive


class Card:
    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.integrated = bool(properties.is_integrated)  # its memory is the host's
        self._context_bytes = _CONTEXT_BYTES + _STACK_BYTES * properties.multi_processor_count  # at the most
        self._device, self._total_bytes = device, properties.total_memory
        self._cap: int | None = None

    def cap(self, nbytes: int) -> None:
        """For as long as this lives, torch's allocator gives up its cache, and then fails, rather than pass the cap."""
        self._cap, key = nbytes, object()
        fraction = (nbytes - self._context_bytes - KERNEL_BYTES) / self._total_bytes
        _fractions[key] = self._device, min(max(fraction, 0.0), 1.0)
        _enforce(self._device, not self.integrated)
        weakref.finalize(self, _lift, key, not self.integrated).atexit = False

    def set_aside(self, nbytes: int) -> None:
        """Count so much against the cap, like the context, for a library that takes it from the driver."""
        self._context_bytes += nbytes
        if self._cap is not None:
            self.cap(self._cap)

    def free_bytes(self) -> int:
        gc.collect()  # an engine that was dropped lingers in cycles, with all its weights
        torch.cuda.empty_cache()
        # The driver does not count the file cache as free, though it would get it.
        free = host_bytes() if self.integrated else torch.cuda.mem_get_info(self._device)[0]
        if self._cap is None:
            return free
        return max(min(free, self._cap - self._context_bytes - torch.cuda.memory_reserved(self._device)), 0)


def _lift(key: object, expandable: bool) -> None:
    _enforce(_fractions.pop(key)[0], expandable)


def _enforce(device: torch.device, expandable: bool) -> None:
    """Expandable segments give back any free page, so that a small tensor cannot hold on to a large one's room."""
    fractions = [fraction for own, fraction in list(_fractions.values()) if own == device]
    torch.cuda.set_per_process_memory_fraction(min(fractions, default=1.0), device)
    if expandable and not _ALLOCATOR_SETTINGS & os.environ.keys():
        configure = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
        (configure or torch.cuda.memory._set_allocator_settings)(f"expandable_segments:{bool(_fractions)}")
