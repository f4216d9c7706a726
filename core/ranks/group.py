"""A model's ranks as one of them sees them: what they exchange, and the orders that the leader gives."""

import gc
import json
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from lanewise.core.errors import Abandoned, GenerationError, LanewiseError, SetupError, described, stop_if_abandoned
from lanewise.core.kernels.ops import Ops
from lanewise.core.ranks.board import TICK_S, Board
from lanewise.core.ranks.transport import Severed, Transport
from lanewise.core.ranks.watch import Progress, Watch
from lanewise.core.weights.cuts import Rank

_HEAD_BYTES = 4096  # of an order, which holds all of a narrow round's; any more follows in a second broadcast
_LENGTH = struct.Struct("<q")
_NCCL_BYTES = 1 << 30  # allowed, not measured at a start: what is free on a shared card also follows other processes


class Ranks:
    """One rank's connection to the others.

    The leader alone runs a round loop, and has a `Watch`. Whatever it does that the followers must do too is a duty,
    which it orders by name.
    """

    def __init__(self, board: Board, rank: Rank, homes: Sequence[str], ops: Ops, watch: Watch | Progress) -> None:
        """`homes` name the memory that each rank draws on: its card's, or its machine's."""
        self.rank, self.sharing, self._ops = rank, homes.count(homes[rank.number]), ops
        self.duties: dict[str, Callable[..., object]] = {}  # of a follower, by the names that orders give them
        self.forget_graphs: Callable[[], None] = lambda: None  # NCCL cannot stop while one holds its kernels
        self._watch = watch if isinstance(watch, Watch) else None
        self._progress = watch.progress if isinstance(watch, Watch) else watch
        own_cards = ops.has_card and len(set(homes)) == rank.of
        self.recordable = own_cards or not ops.has_card
        self.check: Callable[[], None] = partial(check, self._watch)
        self._transport = Transport(board, rank, self.check)
        if self._watch:
            self._watch.abort = self._transport.abort
            weakref.finalize(self, _finalise, weakref.ref(self), self._watch, self._transport)
        if own_cards:
            ops.set_aside(_NCCL_BYTES)
            self._transport.connect_cards(board, ops.device)

    def gather(self, piece: Tensor, pieces: Tensor) -> None:
        """Fill `pieces` [ranks, size] with each rank's `piece` [size]. Both are contiguous."""
        self._progress.steps += 1
        self._transport.gather(piece, pieces)

    def broadcast(self, tensor: Tensor) -> None:
        """Give every rank the leader's values of a contiguous tensor."""
        self._progress.steps += 1
        self._transport.broadcast(tensor)

    def largest(self, values: Sequence[float]) -> list[float]:
        """The largest that any rank has of each."""
        theirs = torch.empty(self.rank.of, len(values), dtype=torch.float64)
        self.gather(torch.tensor(values, dtype=torch.float64), theirs)
        return theirs.amax(0).tolist()

    def share(self, value: object = None) -> list[Any]:
        """Gather each rank's value, as JSON. No rank goes on before all have come, so it is also a barrier."""
        text = json.dumps(value).encode()
        padded = text.ljust(int(self.largest([len(text)])[0]))
        texts = torch.empty(self.rank.of, len(padded), dtype=torch.uint8)
        self.gather(_tensor(padded), texts)
        return [json.loads(row.tobytes()) for row in texts.numpy()]

    def tell(self, duty: str, *arguments: object) -> None:
        """Have the followers do a duty that needs no other rank. On a follower, this does nothing."""
        if self._watch:
            self.check()
            text = json.dumps([duty, *arguments]).encode()
            order = _tensor((_LENGTH.pack(len(text)) + text).ljust(_HEAD_BYTES))
            for part in filter(len, (order[:_HEAD_BYTES], order[_HEAD_BYTES:])):
                self._transport.broadcast(part, wait=False)

    @contextmanager
    def together(self, duty: str, *arguments: object) -> Iterator[None]:
        """Order a duty in which the ranks exchange tensors. The leader does its own part within this.

        Any failure ends all ranks, as they are then out of step. The order waits until the leader's device is idle, so
        a follower that stays behind is stuck, and not still in a long round.
        """
        assert self._watch
        try:
            self._ops.wait()
            self._progress.steps += 1
            self.tell("join", duty, *arguments)
            yield
        except Exception as error:
            raise fail(self._watch, error) from error

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Let the ranks load or compile at their own pace, without seeming to hang. It ends with a barrier."""
        self._progress.loading = True
        yield
        self.share()
        self._progress.loading = False

    def obey(self) -> NoReturn:
        """Do the leader's orders, for as long as this process lives."""

        def join(duty: str, *arguments: object) -> None:
            self._progress.steps += 1
            self.duties[duty](*arguments)
            self._ops.wait()  # or a fault of its device would go unnoticed, while the others wait for that

        self.duties["join"] = join
        while True:
            self._transport.broadcast(head := torch.empty(_HEAD_BYTES, dtype=torch.uint8))
            order = head.numpy().tobytes()
            if (missing := _LENGTH.size + _LENGTH.unpack_from(order)[0] - _HEAD_BYTES) > 0:
                self._transport.broadcast(rest := torch.empty(missing, dtype=torch.uint8))
                order += rest.numpy().tobytes()
            duty, *arguments = json.loads(order[_LENGTH.size :])
            self.duties[duty](*arguments)

    def close(self) -> None:
        """End the followers, and wait until the connections to them are gone."""
        if self._watch:
            self.forget_graphs()
            gc.collect()  # the traceback of a round that failed may still hold one
            self._watch.end()
            self._transport.join()


def _finalise(ranks: weakref.ref[Ranks], watch: Watch, transport: Transport) -> None:
    """End ranks that are collected, or that are still open at Python's exit.

    A collection frees their graphs only after this, and NCCL's abort needs those gone. So the exit waits for it.
    """
    if alive := ranks():
        alive.close()
    else:
        watch.end()
        transport.join_at_exit()


def check(watch: Watch | None) -> None:
    """Raises if the ranks have stopped. What they exchanged last may then be garbage."""
    stop_if_abandoned()
    if watch and watch.ended.is_set():
        raise (SetupError if watch.progress.loading else GenerationError)(watch.failure or "the ranks have stopped")


def fail(watch: Watch, error: Exception) -> LanewiseError:
    """End all ranks after an error on the leader. Returns one that names the first cause, on whichever rank."""
    if isinstance(error, Severed):
        watch.ended.wait(32 * TICK_S)  # for the watch to learn which rank it was, and why
    watch.end(cause_of(error))
    own = isinstance(error, LanewiseError) and not isinstance(error, Severed) and watch.failure == str(error)
    if own or isinstance(error, Abandoned):
        return error  # type: ignore[return-value]
    return (SetupError if watch.progress.loading else GenerationError)(watch.failure or cause_of(error))


def cause_of(error: BaseException) -> str:
    return str(error) if isinstance(error, LanewiseError) else described(error)


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
