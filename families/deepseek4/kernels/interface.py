"""The operations of this family alone. The rules of the shared operations hold here too."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Operand
from lanewise.core.state.kinds import Pool
from lanewise.families.deepseek4.kernels.codecs import Codec

COPIES = 4  # of the residual, side by side in a row: the model's lanes
SIZES = (128, 256, 512)  # of a head
INDEX_SIZES = (64, 128, 256)  # of the indexer's
MOST_CHOSEN = 2048  # blocks


@dataclass(frozen=True, eq=False)
class Mixing:
    """A row's logits times `scales` plus `base` are: a gate for each lane, a gain for each, and a matrix [from, to]."""

    scales: Tensor  # float32 [logits], as is the next; only the gates, where nothing is spread
    base: Tensor
    rounds: int  # of Sinkhorn's normalisation
    delta: float


@dataclass(frozen=True, eq=False)
class Head:
    """What makes an entry of a head's values: an RMS norm, if given, a rotation, and the codec.

    With n frequencies, pair i of the last 2n values, which are neighbours, turns by position * frequencies[i].
    """

    codec: Codec
    frequencies: Tensor  # float32 [n]
    norm: Tensor | None = None  # float32 [size]
    eps: float = 0.0


@dataclass(frozen=True, eq=False)
class Compressor:
    """A token has `width` values and as many gates. A block's pool is its own `ratio` tokens.

    If the width is twice the head's size, the pool is the first halves of the block before, and its own second halves.
    """

    ape: Tensor  # float32 [ratio, width]: added to the gates, by the token's place in its block
    head: Head

    @property
    def ratio(self) -> int:
        return self.ape.shape[0]

    @property
    def width(self) -> int:
        return self.ape.shape[1]

    @property
    def pool(self) -> int:
        return self.ratio * self.width // self.head.codec.size


@dataclass(frozen=True, eq=False)
class Attending:
    head: Head  # of keys, which are the values too
    sinks: Tensor  # float32 [query heads]
    groups: int  # of neighbouring heads, a power of two in each
    causal: bool = True  # if not, every window is a chain, and a row sees all of it after a full ring


@dataclass(frozen=True, eq=False)
class Compressed:
    """An entry for each block of `ratio` tokens. A row sees the blocks that end on its path, with itself or before."""

    pages: Pool
    ratio: int
    chosen: Tensor | None = None  # from `select`, if it attends only to those


class Kernels(ABC):
    @abstractmethod
    def gather(self, x: Tensor, logits: Tensor, mixing: Mixing, norm: Tensor | None, eps: float) -> Operand:
        """The lanes of x [rows, COPIES * width], weighed by sigmoid(gate) + delta and added; then any RMS norm.

        The operation just before this one must not be the one that made x.
        """

    @abstractmethod
    def spread(self, x: Tensor, y: Tensor, logits: Tensor, mixing: Mixing) -> Tensor:
        """New lanes: each is 2 sigmoid(gain) times y [rows, width], plus the lanes of x weighed by its column.

        The matrix is a softmax along each row, plus delta. Its columns are then divided by their sums plus delta, and
        in each further round its rows and then its columns.
        """

    @abstractmethod
    def turn(self, x: Tensor, head: Head, positions: Tensor, out: Tensor | None = None) -> Tensor:
        """Entries [rows * heads, width] from x [rows, heads * size]. `out` may be a pool's data, for its scratch."""

    @abstractmethod
    def compress(self, x: Tensor, compressor: Compressor, pending: Pool, pages: Pool, layout: Layout) -> None:
        """x is [rows, 2 * width]: values, then gates. A row with a note copies its own to that entry of `pending`.

        A row that ends a block writes its scratch entry in `pages`: the values of its pool, weighed in each column by
        the softmax of their gates, and turned by the block's first position. The pool follows the row's own path,
        which continues into `pending`.
        """

    @abstractmethod
    def select(
        self, queries: Tensor, weights: Tensor, codec: Codec, keys: Compressed, count: int, layout: Layout
    ) -> Tensor:
        """The best blocks that each row sees, in rising order and then -1: int32 [rows, count].

        A block's score is the sum over heads of weights [rows, heads] times relu(query . key). A NaN counts as
        infinite, and ties go to the earlier block.
        """

    @abstractmethod
    def attend(
        self, queries: Tensor, attending: Attending, window: Pool, compressed: Compressed | None, layout: Layout
    ) -> Operand:
        """One softmax over a head's sink, the row's window and its blocks: [rows * groups, a group's heads * size].

        The queries are entries that are not rounded. Scores are scaled by size ** -0.5, the sink has no value, and
        the result is turned back by the row's position.
        """
