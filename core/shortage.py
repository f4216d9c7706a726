"""Memory that runs out although it was planned for, as when another program takes some."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lanewise.core.errors import GenerationError


class Shortage(GenerationError):
    """An allocation failed. Unlike other failures of a device, this one leaves it usable."""


@contextmanager
def allocating() -> Iterator[None]:
    """Gives one name to the errors of Python, of torch on a GPU, and of torch on the host."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise Shortage("the server ran out of memory while working on this request") from error
        raise
