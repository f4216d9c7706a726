"""Allocates the pages of one kind of state. A page is known by its first entry."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from lanewise.core.state.kinds import PAGE, Pages


def pages_for(kind: Pages, tokens: int) -> int:
    """The pages that the entries of so many tokens lie in."""
    return -(-(tokens // kind.stride) // PAGE)


class PageAllocator:
    """Counts the holders of each page. Streams and kept prefixes may share one, and it is free once none holds it."""

    def __init__(self, kind: Pages, pages: range) -> None:
        self.page_tokens = kind.stride * PAGE
        self._free = list(reversed(pages))
        self._holders: Counter[int] = Counter()
        self._allocated: Counter[int] = Counter()

    @property
    def held_tokens(self) -> int:
        return len(self._holders) * self.page_tokens

    def shared_tokens(self, joining: Sequence[int]) -> int:
        """The tokens that sharing saves, once one more allocation has joined the others with these pages."""
        copies = self._allocated.total() - len(self._allocated) + sum(page in self._allocated for page in joining)
        return copies * self.page_tokens

    def holders(self, page: int) -> int:
        return self._holders[page]

    def take(self, count: int, reclaim: Callable[[int], None]) -> list[int]:
        """Take free pages for an allocation. `reclaim` is told how many tokens are missing, and must free some."""
        while (missing := count - len(self._free)) > 0:
            reclaim(missing * self.page_tokens)
        pages = [self._free.pop() for _ in range(count)]
        self.hold(pages, allocated=True)
        return pages

    def hold(self, pages: Sequence[int], allocated: bool = False) -> None:
        self._holders.update(pages)
        self._allocated.update(pages if allocated else ())

    def release(self, pages: Sequence[int], allocated: bool = False) -> None:
        _count_down(self._allocated, pages if allocated else ())
        self._free += _count_down(self._holders, reversed(pages))


def _count_down(counts: Counter[int], pages: Iterable[int]) -> list[int]:
    """Returns the pages that reached zero, which are then no longer counted."""
    gone = []
    for page in pages:
        counts[page] -= 1
        if not counts[page]:
            del counts[page]
            gone.append(page)
    return gone
