"""What the hardware can do at best, measured with the libraries' own kernels."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lanewise.core.kernels.ops import Ops


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float
    flops_per_s: float


def measure_ceilings(ops: Ops) -> Ceilings:
    """Memory by a copy on a GPU and a sum on a CPU; arithmetic by a square matmul in the type that we multiply in."""
    device = ops.device
    if ops.has_card:
        source = torch.ones(min(1 << 27, ops.free_bytes() // 32), device=device)  # little is left under a cap
        target, square = torch.empty_like(source), torch.randn(8192, 8192, device=device, dtype=torch.float16)
        bytes_per_s = 2 * source.nbytes / _fastest(lambda: target.copy_(source), ops)
    else:
        source, square = torch.ones(1 << 27), torch.randn(1536, 1536)
        bytes_per_s = source.nbytes / _fastest(source.sum, ops)
    seconds = _fastest(lambda: square @ square, ops)
    if not ops.has_card:  # which library is faster depends on the processor
        seconds = min(seconds, _fastest(lambda: square.numpy() @ square.numpy(), ops))
    return Ceilings(bytes_per_s, 2 * len(square) ** 3 / seconds)


def _fastest(work: Callable[[], object], ops: Ops, calls: int = 4) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        ops.wait()
        return (time.perf_counter() - start) / calls

    return min(seconds() for _ in range(5))
