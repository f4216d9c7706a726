"""Gives rows to the likeliest drafts of trees that are on a GPU, so that the host has only to count them.

Trees are float32 [streams, 3, nodes]: each node's chance, token and parent, likeliest first. A parent of 0 is the
pending token, and the nodes count from 1.
"""

from typing import NamedTuple

from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Ops
from lanewise.core.state.limits import Limits

MOST_NODES = 31  # of a tree, so that a bit for each and one for the pending token fit a word


class Choice(NamedTuple):
    """The trees of a round's streams, and how many of all their nodes get rows."""

    trees: Tensor
    drafts: int


def lay_out(ops: Ops, choice: Choice, roots: Tensor, layout: Layout, limits: Limits, reach: int) -> None:
    """Write all of a layout that follows from the trees, with the rows of `chosen_branches`.

    `roots` holds each stream's pending token, slot and length in turn. Only a recording may read the layout next,
    since a kernel that is launched alone reads it before it awaits its inputs.
    """
    ops.own_kernels(__name__).lay_out(ops, choice, roots, layout, limits, reach)
