"""What a family's vision tower implements."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.images.processor import ImageProcessor, Pixels
from lanewise.core.kernels.ops import Ops


@dataclass(frozen=True, eq=False)
class Tower(ABC):
    """Turns a frame's pixels into rows, which take the place of its tokens' embeddings. Its weights are its fields.

    It sees one frame at a time, so nothing else can reach the bits of that frame's rows.
    """

    ops: Ops
    processor: ImageProcessor

    @property
    @abstractmethod
    def settings(self) -> str:
        """A text that differs wherever the same weights and pixels could give other rows."""

    @abstractmethod
    def encode(self, pixels: Pixels) -> Generator[None, None, Tensor]:
        """Returns the rows [tokens, the model's width]. It yields between steps, and rounds may run there."""

    @abstractmethod
    def workspace_bytes(self, tokens: int) -> tuple[int, int]:
        """For a frame of so many tokens: what it holds between steps, and the most that a step adds to that."""

    @abstractmethod
    def warm_up(self) -> None:
        """Compile the kernels that frames will need."""
