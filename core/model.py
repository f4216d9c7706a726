"""What a family gives the core."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Matrix, Ops
from lanewise.core.state.kinds import Kind, Pools


@dataclass(frozen=True, eq=False)
class Model(ABC):
    """A forward in three steps, with its weights in its fields. The residual that they pass on is [rows, width]."""

    ops: Ops
    embedding: Matrix
    output: Matrix  # the very same object as `embedding` where the two are tied
    blocks: Sequence[object]
    state: tuple[Kind, ...]
    max_context: int

    @property
    def vocab(self) -> int:
        return self.output.rows

    def embed(self, layout: Layout) -> Tensor:
        return self.ops.embed(self.embedding, layout.tokens)

    @abstractmethod
    def layer(self, index: int, x: Tensor, layout: Layout, pools: Pools) -> Tensor:
        """The residual after block `index`, as a new tensor."""

    @abstractmethod
    def head(self, x: Tensor) -> Tensor:
        """Logits [rows, vocab]."""
