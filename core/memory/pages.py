"""Allocates the pages of one kind of state. A page is known by its first entry, or on the host by a negative number."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from torch import Tensor

from lanewise.core.state.kinds import PAGE, Pages


def pages_for(kind: Pages, tokens: int) -> int:
    """The pages that the entries of so many tokens lie in."""
    return -(-(tokens // kind.stride) // PAGE)


class PageAllocator:
    """Counts the holders of each page. Streams and kept prefixes may share one, and it is free once none holds it."""

    def __init__(self, kind: Pages, pages: range) -> None:
        self.page_tokens = kind.stride * PAGE
        self.on_host: dict[int, Tensor] = {}  # the entries of the pages that have left the device
        self._host_pages = count(-1, -1)
        self._free = list(reversed(pages))
        self._holders: Counter[int] = Counter()
        self._allocated: Counter[int] = Counter()

    @property
    def held_tokens(self) -> int:
        return (len(self._holders) - len(self.on_host)) * self.page_tokens

    def shared_tokens(self, joining: Sequence[int]) -> int:
        """The tokens that sharing saves, once one more allocation has joined the others with these pages."""
        copies = self._allocated.total() - len(self._allocated) + sum(page in self._allocated for page in joining)
        return copies * self.page_tokens

    def holders(self, page: int) -> int:
        return self._holders[page]

    def is_idle(self, page: int) -> bool:
        """Whether a page takes room on the device, though no stream uses it."""
        return page >= 0 and page not in self._allocated

    def take(self, wanted: int, reclaim: Callable[[int], None]) -> list[int]:
        """Take free pages for an allocation. `reclaim` is told how many are missing, and must free some."""
        while (missing := wanted - len(self._free)) > 0:
            reclaim(missing)
        pages = [self._free.pop() for _ in range(wanted)]
        self.hold(pages, allocated=True)
        return pages

    def hold(self, pages: Sequence[int], allocated: bool = False) -> None:
        self._holders.update(pages)
        self._allocated.update(pages if allocated else ())

    def release(self, pages: Sequence[int], allocated: bool = False) -> None:
        _count_down(self._allocated, pages if allocated else ())
        for page in _count_down(self._holders, reversed(pages)):
            if page < 0:
                del self.on_host[page]
            else:
                self._free.append(page)

    def to_host(self, page: int, entries: Tensor) -> int:
        """Free an idle page, whose holders now hold this copy. Returns the copy's number."""
        copy = next(self._host_pages)
        self.on_host[copy], self._holders[copy] = entries, self._holders.pop(page)
        self._free.append(page)
        return copy

    def from_host(self, copy: int, page: int) -> Tensor:
        """The holders of a copy now hold a page that one of them has taken. Returns the entries to fill it with."""
        self._holders[page] = self._holders.pop(copy)
        del self._allocated[copy]
        return self.on_host.pop(copy)


def _count_down(counts: Counter[int], pages: Iterable[int]) -> list[int]:
    """Returns the pages that reached zero, which are then no longer counted."""
    gone = []
    for page in pages:
        counts[page] -= 1
        if not counts[page]:
            del counts[page]
            gone.append(page)
    return gone
