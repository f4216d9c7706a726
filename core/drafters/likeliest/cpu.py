"""The likeliest tokens, on the CPU. A task takes one row."""

import math

from torch import Tensor

from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.kernels.cpu.arrays import Array
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import lane_max, larger, read
from lanewise.core.kernels.cpu.team import Launch
from lanewise.core.kernels.cpu.vectors import LANES, splat


def find(ops: CpuOps, logits: Tensor, skipped: range, found: Tensor) -> None:
    ops.launch(Launch(_rank(logits, skipped.start, len(skipped), found), len(logits)))


@Kernel
def _rank(row: int, logits: Array, gap_start: int, gap: int, found: Array) -> None:
    """An insertion sort. Most vectors hold nothing above the lowest so far, and are passed over."""
    own, scores, tokens, count = logits[row], found[row, 0], found[row, 1], found.shape[2]
    for first in range(0, len(own), LANES):
        numbers = larger(splat(-math.inf, LANES), read(own, first, -math.inf))
        if first >= count and lane_max(numbers) <= scores[count - 1]:
            continue
        for column in range(first, min(first + LANES, len(own))):
            score, place = own[column] if own[column] > -math.inf else -math.inf, min(column, count)
            while place > 0 and scores[place - 1] < score:
                if place < count:
                    scores[place], tokens[place] = scores[place - 1], tokens[place - 1]
                place -= 1
            if place < count:
                scores[place], tokens[place] = score, column + gap * (column >= gap_start)
