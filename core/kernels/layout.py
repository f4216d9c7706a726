"""A round as kernels see it."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

BLOCK = 64  # most rows in a block

_EMPTY = torch.empty(0, dtype=torch.int32)


class Count(IntEnum):
    """Where each of the round's totals stands in `Layout.counts`."""

    ROWS = 0
    WINDOWS = 1
    BLOCKS = 2
    OUTPUTS = 3
    WIDEST = 4  # rows in the largest block
    LONGEST = 5  # the highest position, plus one
    RUNS = 6  # more than the windows, if any of them branches


@dataclass(frozen=True, eq=False)
class Layout:
    """Which stream, position and ancestors each row has. Every field is an int32 vector on the device.

    A recorded round is replayed with new values in the same vectors, so the host may use only their lengths. Past
    the live counts they hold padding, which must leave all state alone: slot -1, note -1, size 0, and otherwise 0.

    A window's rows are adjacent, parents first. It starts with its certain rows, a chain; the rest are drafts. A run
    is a stretch of rows in which each is the child of the one before.
    """

    counts: Tensor

    # One value for each row.
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    depths: Tensor  # ancestors inside the window; position - depth is the stream's committed length
    guesses: Tensor  # drafts on the path to this row, itself included
    lineages: Tensor  # its ancestor at depth j <= depth is the row `ancestors[lineage + j]`; shared by a run
    run_ends: Tensor  # the first row after its run
    notes: Tensor  # its scratch entry in trails, or -1

    ancestors: Tensor

    # One value for each window.
    window_firsts: Tensor
    window_sizes: Tensor
    window_certain: Tensor  # may be 0
    window_behind: Tensor  # the drafts accepted in its last round, which its slots have yet to absorb from a trail

    # Windows cut into blocks of at most BLOCK rows.
    block_firsts: Tensor
    block_sizes: Tensor

    outputs: Tensor  # the rows whose logits are wanted, in order

    # Both are empty unless the model sees images.
    pictured: Tensor = _EMPTY  # for each row, 1 if it stands for a piece of an image
    offsets: Tensor = _EMPTY  # three for each row: from its position to those in time, height and width
