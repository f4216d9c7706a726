"""Where a stack of attention layers keeps its keys and values."""

from collections.abc import Sequence

from lanewise.core.state.kinds import Pages, Ring


def caches_for(sliding: Sequence[bool], width: int, window: int, head_size: int = 0) -> list[Pages | Ring]:
    """Each layer's kind of state: one ring for all that slide, and pages for the others."""
    ring = Ring(tuple(index for index, slides in enumerate(sliding) if slides), width, window, head_size)
    pages = Pages(tuple(index for index, slides in enumerate(sliding) if not slides), width, head_size=head_size)
    return [ring if slides else pages for slides in sliding]
