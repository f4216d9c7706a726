"""The networks that drafters run. They are free of the promise: their bits choose rows, and nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from lanewise.core.errors import ModelError
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Ops
from lanewise.core.state.kinds import Kind, Pages, Pools, Ring


class ForeignDrafterError(ModelError):
    """A drafter is for another family. A family raises this to be served without it, rather than refused."""


@dataclass(frozen=True)
class DrafterSettings:
    """What the user has said of a drafter, over what its file says."""

    window: int | None = None  # of its sliding layers; 0 for none
    rope_base: float | None = None
    mask_token: int | None = None


@dataclass(frozen=True, eq=False)
class DraftNetwork(ABC):
    """The network behind a drafter.

    Holds its weights in its fields, those that it borrows from the target included. It reads a row of features for each
    token that the target has committed. The methods that take a layout are recorded, so they do their arithmetic in
    `ops`; `features` is not, and may use torch.
    """

    name: str
    ops: Ops
    state: tuple[Kind, ...]
    taps: tuple[int, ...]  # the target's layers whose residuals it reads
    feature_width: int
    horizon: int | None = field(default=None, kw_only=True)  # the most tokens that any layer keeps

    @cached_property
    def kept(self) -> dict[Kind, Kind]:
        """Each kind of its state, and what is kept in its place: under a horizon, rings that are no longer."""

        def within(kind: Kind, horizon: int) -> Kind:
            if isinstance(kind, Pages):
                return Ring(kind.layers, kind.width, horizon)
            return replace(kind, window=min(kind.window, horizon)) if isinstance(kind, Ring) else kind

        return {kind: within(kind, self.horizon) if self.horizon else kind for kind in self.state}

    def features(self, tapped: Tensor) -> Tensor:
        """From the tapped residuals, side by side in the order of `taps`: float32 [rows, feature width]."""
        return tapped


@dataclass(frozen=True, eq=False)
class MaskedNetwork(DraftNetwork):
    """Guesses a whole block of tokens in one pass."""

    block_size: int  # rows, the first of which holds the stream's pending token
    mask_token: int  # in the others

    @abstractmethod
    def remember(self, features: Tensor, layout: Layout, pools: Pools) -> None:
        """Write what each row's features add to the state to that row's scratch entries."""


@dataclass(frozen=True, eq=False)
class BlockNetwork(MaskedNetwork):
    """Each masked row guesses its own token, whatever the others guess."""

    @abstractmethod
    def guess(self, layout: Layout, pools: Pools) -> Tensor:
        """Every window is a block, and is not committed. Logits [outputs, vocab] for the token at each output row.

        A network with a drafter of its own may put more beside them.
        """


@dataclass(frozen=True, eq=False)
class Link:
    """One draft of every window's chain."""

    logits: Tensor  # [windows, vocab]
    tokens: Tensor  # int32 [windows]
    confidence: Tensor  # [windows, 1]: the logit of the chance that it is right, if those before it are


@dataclass(frozen=True, eq=False)
class ChainNetwork(MaskedNetwork):
    """Each row guesses the token after its own, knowing the guess before, and says how far it trusts it."""

    vocab: int

    @abstractmethod
    def chain(self, layout: Layout, pools: Pools, draw: Callable[[Tensor, int], Tensor]) -> list[Link]:
        """Every window is a block, and is not committed. A link for each row of a block.

        `draw` gives the tokens for the logits of the blocks' row of that number: -1 where there is none.
        """


@dataclass(frozen=True, eq=False)
class StepNetwork(DraftNetwork):
    """Guesses one token at a time. With taps, the row at position p has the features of p and the token of p + 1."""

    @abstractmethod
    def step(self, features: Tensor, layout: Layout, pools: Pools) -> tuple[Tensor, Tensor]:
        """At each output row: logits for the token after the row's own, and a residual to feed back."""

    def fed_back(self, residual: Tensor) -> Tensor:
        """The features that stand in for the target's, in the row that takes the guess."""
        return self.features(residual)
