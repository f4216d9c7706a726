"""The operations of this family alone. The rules of the shared operations hold here too."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Operand
from lanewise.core.state.kinds import Pool, Slot, Trail

CHUNK = 8  # steps that the kernel in CUDA C++ absorbs at once


@dataclass(frozen=True, eq=False)
class Delta:
    """A Gated DeltaNet block's sizes and small weights. Value head h reads key head h % key_heads."""

    key_heads: int
    value_heads: int
    size: int  # of key and value heads alike; a power of two, at least 16
    conv: Tensor  # float32 [taps, channels]; the last tap meets the row itself
    a: Tensor  # float32 [value heads], negative
    dt_bias: Tensor  # float32 [value heads]

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * self.size

    @property
    def step_width(self) -> int:
        """A step is q, k and v, then each value head's decay, then its beta, padded to a multiple of 16."""
        return self.channels + -(-2 * self.value_heads // 16) * 16

    def state(self, layers: tuple[int, ...], taps: int, lag: int) -> tuple[Trail, Trail, Slot]:
        """What such blocks keep: the convolution's inputs, the steps that are still to be absorbed, and S."""
        conv_inputs, steps = Trail(layers, self.channels, reach=taps - 1), Trail(layers, self.step_width, lag=lag)
        return conv_inputs, steps, Slot(layers, self.value_heads * self.size**2)


class Kernels(ABC):
    def lag(self, delta: Delta) -> int:
        """The most certain rows that `delta_recur` leaves for a later round to absorb."""
        return 0

    @abstractmethod
    def delta_steps(
        self, qkv: Tensor, alpha: Tensor, beta: Tensor, delta: Delta, conv_inputs: Pool, trail: Pool, layout: Layout
    ) -> Tensor:
        """Each row's step of the recurrence: [rows, step width].

        q, k and v are the SiLU of the convolution along the row's own path, which continues into `conv_inputs` and
        is zero before position 0. Heads of q and k are divided by sqrt(sum of squares + 1e-6), and q by sqrt(size)
        too. The decay is exp(a * softplus(alpha + dt_bias)), and beta goes through a sigmoid. Columns of
        alpha and beta past the value heads are not read.

        A row with a note writes its `qkv` to that entry of `conv_inputs`, and its step to that of `trail`.
        """

    @abstractmethod
    def delta_recur(self, steps: Tensor, delta: Delta, recurrence: Pool, trail: Pool, layout: Layout) -> Tensor:
        """Run the steps along each row's path, and return what its query reads: [rows, value heads * size].

        For a value head with state S [key, value]: S *= decay; S += k (beta (v - S^T k))^T; read S^T q. A window
        first replays the steps that its slot is behind by, from `trail`, and stores S after its certain rows. With a
        `lag`, it may store S up to so many steps sooner, and replay those too. The order within a slot is its own.
        """

    @abstractmethod
    def gated_norm(self, x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Operand:
        """The RMS norm of each head of x [rows, heads * size], times weight [size], times silu(z)."""
