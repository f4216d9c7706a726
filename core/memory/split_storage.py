"""The entries of a model that is split over ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor

from lanewise.core.kernels.ops import Ops
from lanewise.core.memory.extents import Extent
from lanewise.core.memory.storage import Storage
from lanewise.core.ranks.group import Ranks
from lanewise.core.state.kinds import Kind
from lanewise.core.state.limits import Limits

_TRANSFER_BYTES = 32 << 20  # that cross between ranks at a time, unless one layer has more


class SplitStorage(Storage):
    """One rank's columns of every entry. The followers make each copy that the leader makes.

    On the leader's host an entry has all ranks' columns side by side, so the prefix cache knows nothing of ranks.
    """

    def __init__(self, ranks: Ranks, extents: Mapping[Kind, Extent], limits: Limits, homes: Mapping[Kind, Ops]) -> None:
        super().__init__(extents, limits, homes)
        self._ranks, self._kinds = ranks, list(extents)
        widths = zip(*ranks.share([kind.width for kind in extents]), strict=True)
        self._widest: dict[Kind, int] = dict(zip(extents, map(max, widths), strict=True))
        of_a_kind = {"list": self.list_pages, "copy": self.copy_page, "read": self._gather, "write": self._scatter}
        ranks.duties |= {name: self._by_index(duty) for name, duty in of_a_kind.items()}  # type: ignore[arg-type]
        ranks.duties |= {"zero": self.zero, "move": self.move}

    def width(self, kind: Kind) -> int:
        return self._ranks.rank.of * self._widest[kind]

    def zero(self, slot: int) -> None:
        self._ranks.tell("zero", slot)
        super().zero(slot)

    def list_pages(self, kind: Kind, slot: int, first: int, pages: Sequence[int]) -> None:
        self._ranks.tell("list", self._kinds.index(kind), slot, first, pages)
        super().list_pages(kind, slot, first, pages)

    def copy_page(self, kind: Kind, source: int, destination: int) -> None:
        self._ranks.tell("copy", self._kinds.index(kind), source, destination)
        super().copy_page(kind, source, destination)

    def move(self, pairs: Sequence[Sequence[int]]) -> None:
        self._ranks.tell("move", pairs)
        super().move(pairs)

    def read(self, kind: Kind, first: int, into: Tensor) -> None:
        with self._ranks.together("read", self._kinds.index(kind), first, into.shape[1]):
            self._gather(kind, first, into.shape[1], into)
        self._ranks.check()

    def write(self, kind: Kind, first: int, entries: Tensor) -> None:
        with self._ranks.together("write", self._kinds.index(kind), first, entries.shape[1]):
            self._scatter(kind, first, entries.shape[1], entries)

    def _gather(self, kind: Kind, first: int, count: int, into: Tensor | None = None) -> None:
        for layers, own in self._transfers(kind, first, count):
            sent = own.new_zeros(*own.shape[:2], self._widest[kind])
            sent[..., : kind.width] = own
            received = own.new_empty(self._ranks.rank.of, *sent.shape)
            self._ranks.gather(sent.view(-1), received.flatten(1))
            if into is not None:
                into[layers] = received.permute(1, 2, 0, 3).flatten(2)

    def _scatter(self, kind: Kind, first: int, count: int, entries: Tensor | None = None) -> None:
        for layers, own in self._transfers(kind, first, count):
            whole = own.new_empty(*own.shape[:2], self.width(kind))
            if entries is not None:
                whole.copy_(entries[layers], non_blocking=True)
            self._ranks.broadcast(whole)
            own.copy_(whole.narrow(2, self._ranks.rank.number * self._widest[kind], kind.width))

    def _transfers(self, kind: Kind, first: int, count: int) -> Iterator[tuple[slice, Tensor]]:
        """This rank's columns of the entries, some layers at a time."""
        data = self.data[kind][:, first : first + count]
        step = max(_TRANSFER_BYTES // (count * self.width(kind) * data.itemsize), 1)
        for layer in range(0, len(data), step):
            yield slice(layer, layer + step), data[layer : layer + step]

    def _by_index(self, duty: Callable[..., None]) -> Callable[..., None]:
        return lambda index, *arguments: duty(self._kinds[index], *arguments)
