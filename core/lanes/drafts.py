"""What the round loop asks of a drafter, and the trees that drafts form."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.memory.pool import AcceptedPath, StatePool


@dataclass(eq=False, slots=True)
class Node:
    """A drafted token, with the chance that the reply takes the whole path to it: never more than its parent's."""

    token: int
    chance: float
    children: list["Node"] = field(default_factory=list)


Branch = tuple[Node, Node | None]  # a node, and its parent unless that is the pending token


def chain(tokens: Sequence[int], rate: float) -> list[Node]:
    """A forest of one path, on which each token is right at this rate if those before it were."""
    forest: list[Node] = []
    for depth in range(len(tokens), 0, -1):
        forest = [Node(tokens[depth - 1], rate**depth, forest)]
    return forest


def merge(forests: Iterable[list[Node]]) -> list[Node]:
    """One forest in which paths that agree share their nodes, and the likeliest sibling comes first."""
    forests = [forest for forest in forests if forest]
    if len(forests) == 1:
        return forests[0]
    alike: dict[int, list[Node]] = {}
    for forest in forests:
        for node in forest:
            alike.setdefault(node.token, []).append(node)
    merged = [
        Node(token, max(node.chance for node in same), merge(node.children for node in same))
        for token, same in alike.items()
    ]
    return sorted(merged, key=lambda node: -node.chance)


def walk(forest: Sequence[Node]) -> list[Branch]:
    """Each node with its parent, depth first, which makes runs as long as they can be."""
    branches: list[Branch] = []
    _descend(forest, None, branches)
    return branches


def _descend(children: Sequence[Node], parent: Node | None, branches: list[Branch]) -> None:
    for node in children:
        branches.append((node, parent))
        if node.children:
            _descend(node.children, node, branches)


def chosen_branches(trees: NDArray[np.float32], drafts: int) -> list[list[Branch]]:
    """The nodes that `tree_rows` gives rows to, in their rows' order: the likeliest, with ties to the earlier tree."""
    owners = (-trees[:, 0]).argsort(None, stable=True)[:drafts] // trees.shape[2]
    forests = []
    for tree, share in zip(trees, np.bincount(owners, minlength=len(trees)), strict=True):
        nodes = [Node(-1, 1.0)]
        for chance, token, parent in tree[:, :share].T.tolist():
            nodes.append(Node(int(token), chance))
            nodes[int(parent)].children.append(nodes[-1])
        forests.append(walk(nodes[0].children))
    return forests


def with_drafts(root: Window, branches: Iterable[Branch]) -> Window:
    """A window of one row, then these drafts."""
    tokens, parents = [*root.tokens], []
    rows: dict[Node | None, int] = {None: 0}
    for node, parent in branches:
        if parent in rows:
            rows[node] = len(tokens)
            tokens.append(node.token)
            parents.append(rows[parent])
    return Window(root.allocation, tokens, parents, outputs=len(tokens), offsets=root.offsets)


@dataclass(frozen=True)
class Prices:
    """What a round and its rows cost, for a drafter that has to decide how far to go."""

    round_ms: float  # of the coming round, without drafts
    row_ms: float  # of each of its next few rows


class Drafter(ABC):
    """Guesses how replies go on. A wrong guess costs time and nothing else."""

    name: str
    costly = False  # takes enough time that it should rest while it does not pay
    branches = 1  # candidates for each token that its drafts may hold; 1 makes them a chain
    taps: tuple[int, ...] = ()  # the target's layers whose residuals it reads
    pool: StatePool | None = None  # of its own state, in which each drafting stream has an allocation

    def refresh_weights(self) -> None:
        """Adapt to an update of the target's weights. No stream is open."""
        return

    def open(self, stream: Stream) -> None:
        return

    def close(self, stream: Stream) -> None:
        return

    def stage_taps(self, taps: Mapping[int, Tensor], windows: Mapping[Stream, Window]) -> None:
        """Take what it may need of a round's taps, while the device is busy and before any row is known to be kept."""
        return

    def draft_ahead(self, draws: Tensor) -> None:
        """Start on the next round's drafts, from this round's draws while they are still on the device.

        It is called after `stage_taps`, if all streams will take their draws as they are and likely draft again.
        """
        return

    def absorb(self, paths: Mapping[Stream, AcceptedPath], taps: Mapping[int, Tensor]) -> None:
        """Learn what the last round kept. The rows of each path index the taps."""
        return

    def catch_up(self, lengths: Mapping[Stream, int]) -> None:
        """Commit at least so many of each stream's tokens to its allocation."""
        return

    def propose_on_device(self, depths: Mapping[Stream, int]) -> Tensor | None:
        """A tree for each of these streams, as `tree_rows` takes them, without waiting for the target's device.

        None if it cannot, and `propose` is then asked.
        """
        return None

    @abstractmethod
    def propose(self, depths: Mapping[Stream, int], prices: Prices) -> Mapping[Stream, list[Node]]:
        """For any of these streams, what may follow its pending token, to at most the given depth.

        Siblings come likeliest first.
        """
