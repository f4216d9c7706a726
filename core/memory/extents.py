"""How many entries each kind of state needs under given limits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lanewise.core.memory.pages import pages_for
from lanewise.core.state.kinds import PAGE, Kind, Pages, Ring, Slot, Trail
from lanewise.core.state.limits import Limits

_SPARE_PAGES = 64  # for a wide stride, which makes few pages though every kept prefix holds one of its own


@dataclass(frozen=True)
class Extent:
    """How a kind's entries divide between the round's scratch and the streams."""

    base: int
    span: int
    entries: int
    dtype: torch.dtype

    def of_slot(self, slot: int) -> slice:
        """One stream's entries, in any kind but pages."""
        size = self.span or 1
        return slice(self.base + slot * size, self.base + (slot + 1) * size)


def reach_of(kinds: Sequence[Kind]) -> int:
    """How many of a window's last certain rows need a note."""
    return max((kind.reach or kind.lag for kind in kinds if isinstance(kind, Trail)), default=0)


def extents(kinds: Sequence[Kind], limits: Limits, cache_type: torch.dtype) -> Iterator[tuple[Kind, Extent]]:
    notes = min(limits.drafts + limits.streams * reach_of(kinds), limits.rows)
    for kind in kinds:
        match kind:
            case Pages():
                pages = pages_for(kind, limits.cache_tokens) + limits.streams  # each one's last may be part full
                pages += _SPARE_PAGES * (kind.stride >= PAGE)
                yield (
                    kind,
                    Extent(limits.rows, 0, limits.rows + pages * PAGE, torch.int16 if kind.types else cache_type),
                )
            case Ring():
                span = min(kind.window, limits.context)
                entries = limits.rows + limits.streams * span
                yield kind, Extent(limits.rows, span, entries, torch.int16 if kind.types else cache_type)
            case Trail():
                span = kind.reach or max(limits.depth + kind.lag, 1)
                yield kind, Extent(notes, span, notes + limits.streams * span, torch.float32)
            case Slot():
                yield kind, Extent(0, 0, limits.streams, torch.float32)
