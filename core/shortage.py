"""Memory that runs out although it was planned for, as when another program takes some."""

import torch

from lanewise.core.errors import GenerationError


class Shortage(GenerationError):
    """An allocation failed. Unlike other failures of a device, this one leaves it usable."""


class allocating:  # a generator would take microseconds of every token
    """Gives one name to the errors of Python, of torch on a GPU, and of torch on the host."""

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error and (isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)):
            raise Shortage("the server ran out of memory while working on this request") from error
