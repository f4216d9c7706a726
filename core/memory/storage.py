"""A pool's entries on their devices, and every copy that is made of them."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from lanewise.core.kernels.ops import Ops
from lanewise.core.kernels.staging import Staging
from lanewise.core.memory.extents import Extent
from lanewise.core.memory.pages import pages_for
from lanewise.core.state.kinds import PAGE, Kind, Pages, Pool, Ring, Slot, Trail
from lanewise.core.state.limits import Limits


class Storage:
    """Holds the entries of each kind, and the streams' page tables. The pool decides whose they are."""

    def __init__(self, extents: Mapping[Kind, Extent], limits: Limits, homes: Mapping[Kind, Ops]) -> None:
        self.layer_pools: dict[tuple[Kind, int], Pool] = {}
        self.moved: list[Pages | Ring | Trail] = [kind for kind in extents if not isinstance(kind, Slot)]
        self.data, self._tables = dict[Kind, Tensor](), dict[Kind, Tensor]()
        for kind, extent in extents.items():
            device = homes[kind].device
            data = torch.empty(len(kind.layers), extent.entries, kind.width, dtype=extent.dtype, device=device)
            pages = max(pages_for(kind, limits.context), 1) if isinstance(kind, Pages) else 1
            table = torch.zeros(limits.streams, pages, dtype=torch.int32, device=device)
            self.data[kind], self._tables[kind] = data, table
            types = kind.types if isinstance(kind, Pages | Ring) else None
            for layer, entries in zip(kind.layers, data, strict=True):
                self.layer_pools[kind, layer] = Pool(entries, extent.base, extent.span, table, types)

        sizes: dict[Ops, dict[str, int]] = {}
        for index, kind in enumerate(self.moved):
            sizes.setdefault(homes[kind], {})[str(index)] = 1 + 2 * extents[kind].base
        self._movers = [self._mover(ops, Staging(own, ops.device)) for ops, own in sizes.items()]

    def width(self, kind: Kind) -> int:
        """The width of an entry on the host."""
        return kind.width

    def zero(self, slot: int) -> None:
        """Start a stream's recurrences afresh."""
        for kind, data in self.data.items():
            if isinstance(kind, Slot):
                data[:, slot] = 0

    def list_pages(self, kind: Kind, slot: int, first: int, pages: Sequence[int]) -> None:
        """Enter pages in a stream's table, from a place on."""
        row = self._tables[kind][slot, first : first + len(pages)]
        row.copy_(torch.tensor(pages, dtype=torch.int32), non_blocking=True)  # read by the time this returns

    def copy_page(self, kind: Kind, source: int, destination: int) -> None:
        self.data[kind][:, destination : destination + PAGE] = self.data[kind][:, source : source + PAGE]

    def move(self, pairs: Sequence[Sequence[int]]) -> None:
        """Copy single entries. For each kind in `moved`, `pairs` holds sources and destinations by turns."""
        for moves, replay in self._movers:
            for index, table in moves.host.items():
                own = pairs[int(index)]
                table[: 1 + len(own)] = [len(own) // 2, *own]
            moves.upload()
            replay()

    def read(self, kind: Kind, first: int, into: Tensor) -> None:
        """Fill [layers, entries, width] on the host, from an entry on."""
        into.copy_(self.data[kind][:, first : first + into.shape[1]])

    def write(self, kind: Kind, first: int, entries: Tensor) -> None:
        """Copy entries from the host. If they are pinned, only a later `read` may change them."""
        self.data[kind][:, first : first + entries.shape[1]].copy_(entries, non_blocking=True)

    def _mover(self, ops: Ops, moves: Staging) -> tuple[Staging, Callable[[], None]]:
        """One device's table of moves, and the recording that makes them."""

        def move() -> None:
            for index, table in moves.device.items():
                ops.move(self.data[self.moved[int(index)]], table)

        return moves, ops.record(move)[1]
