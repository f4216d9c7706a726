"""Who holds the pages of one kind. A page is known by its first entry."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from lanewise.core.state.kinds import PAGE, Pages


def pages_for(kind: Pages, tokens: int) -> int:
    """The pages that the entries of so many tokens lie in."""
    return -(-(tokens // kind.stride) // PAGE)


class PageBook:
    """Seats and kept prefixes may all hold the same page. It is free once none does."""

    def __init__(self, kind: Pages, pages: range) -> None:
        self.page_tokens = kind.stride * PAGE
        self._free = list(reversed(pages))
        self._holders: Counter[int] = Counter()
        self._seated: Counter[int] = Counter()

    @property
    def held_tokens(self) -> int:
        return len(self._holders) * self.page_tokens

    def shared_tokens(self, joining: Sequence[int]) -> int:
        """What sharing saves the seats, once one more has joined them with these pages."""
        copies = self._seated.total() - len(self._seated) + sum(page in self._seated for page in joining)
        return copies * self.page_tokens

    def holders(self, page: int) -> int:
        return self._holders[page]

    def take(self, count: int, reclaim: Callable[[int], None]) -> list[int]:
        """Free pages, for a seat. `reclaim` is told how many tokens are missing, and must let go of some page."""
        while (missing := count - len(self._free)) > 0:
            reclaim(missing * self.page_tokens)
        pages = [self._free.pop() for _ in range(count)]
        self.hold(pages, seated=True)
        return pages

    def hold(self, pages: Sequence[int], seated: bool = False) -> None:
        self._holders.update(pages)
        self._seated.update(pages if seated else ())

    def release(self, pages: Sequence[int], seated: bool = False) -> None:
        _count_down(self._seated, pages if seated else ())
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
