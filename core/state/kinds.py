"""The kinds of state that a family can declare. The core keeps them without knowing what they mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lanewise.core.state.cache_types import Types, packing_of

PAGE = 64  # entries in a page


@dataclass(frozen=True, eq=False)
class Pages:
    """An entry in the cache type for every `stride` tokens of a stream, written by the last of them.

    With a head size, an entry is the keys and values of `Ops.attend`, and the user may choose their types. The core
    then allocates another kind in its place, whose width counts 16-bit words.
    """

    layers: tuple[int, ...]
    width: int
    stride: int = 1
    head_size: int = 0
    types: Types | None = None


@dataclass(frozen=True, eq=False)
class Ring:
    """An entry in the cache type for each of a stream's last `window` tokens. It may hold heads, as pages do."""

    layers: tuple[int, ...]
    width: int
    window: int
    head_size: int = 0
    types: Types | None = None


@dataclass(frozen=True, eq=False)
class Trail:
    """A float32 entry for each of a stream's last `reach` tokens, for later rounds alone to read.

    Only rows with a note have a scratch entry, so a long prompt chunk takes no room. Without a reach, a trail keeps
    the accepted drafts that the stream's slots have yet to absorb, and the `lag` tokens before them.
    """

    layers: tuple[int, ...]
    width: int
    reach: int | None = None
    lag: int = 0


@dataclass(frozen=True, eq=False)
class Slot:
    """`width` float32 values for each stream, zero at first: a recurrence over its tokens.

    A forward absorbs the drafts accepted in the stream's last round, then the window's certain rows, and no others.
    It may stop a few tokens short of those, if a trail's `lag` keeps them for the next forward.
    """

    layers: tuple[int, ...]
    width: int


Kind = Pages | Ring | Trail | Slot


@dataclass(frozen=True)
class CacheFormat:
    """How the user wants keys and values kept. By default they are as the family declared them."""

    types: Types | None = None
    window: int = 0  # tokens that layers with pages see; 0 for all

    def applied(self, kind: Kind) -> Kind:
        """The kind to allocate for one that was declared."""
        if self.window and isinstance(kind, Pages):
            kind = Ring(kind.layers, kind.width, self.window, kind.head_size)
        if self.types is None or not isinstance(kind, Pages | Ring):
            return kind
        packing = packing_of(self.types, kind.width // (2 * kind.head_size), kind.head_size)
        return replace(kind, width=packing.width, types=self.types)


@dataclass(frozen=True, eq=False)
class Pool:
    """One layer's share of a kind, as kernels see it. Position p of the stream in slot s is at entry

    - Pages: `table[s, e // PAGE] + e % PAGE`, where e = p // stride;
    - Ring and Trail: `base + s * span + p % span`;
    - Slot: `s`.

    Entries below `base` are the round's scratch: one for each row, or for each note in a Trail. An entry that
    was never written may hold anything.
    """

    data: Tensor  # [entries, width]
    base: int
    span: int  # 0 for Pages and Slot
    table: Tensor  # int32 [slots, pages]
    types: Types | None = None  # of packed keys and values


Pools = Mapping[tuple[Kind, int], Pool]  # by kind and layer


def caches_for(sliding: Sequence[bool], width: int, window: int, head_size: int = 0) -> list[Pages | Ring]:
    """Each layer's kind of state: one ring for all that slide, and pages for the others."""
    ring = Ring(tuple(index for index, slides in enumerate(sliding) if slides), width, window, head_size)
    pages = Pages(tuple(index for index, slides in enumerate(sliding) if not slides), width, head_size=head_size)
    return [ring if slides else pages for slides in sliding]
