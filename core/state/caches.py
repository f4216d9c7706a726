"""Where a stack of attention layers keeps its keys and values."""

from collections.abc import Sequence

from lanewise.core.state.kinds import Pages, Ring


def caches_for(sliding: Sequence[bool], width: int, window: int) -> list[Pages | Ring]:
    """Each layer's kind of state: one ring for all that slide, and pages for the others."""
    ring = Ring(tuple(index for index, slides in enumerate(sliding) if slides), width, window)
    pages = Pages(tuple(index for index, slides in enumerate(sliding) if not slides), width)
    return [ring if slides else pages for slides in sliding]
