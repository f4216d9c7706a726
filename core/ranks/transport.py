"""torch.distributed's groups for one model: gloo for the host's memory, and NCCL between GPUs.

They are made apart from torch's default group, which belongs to the program that runs an `Engine`.
"""

import atexit
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import Tensor

from lanewise.core.errors import GenerationError
from lanewise.core.ranks.board import CONNECTING, FOR_EVER, TICK_S, Board, dist, on_a_thread
from lanewise.core.weights.cuts import Rank

_TICK = timedelta(seconds=TICK_S)
_ABORTING_S = 10


class Severed(GenerationError):
    """The connection to another rank has broken."""


class Transport:
    """Collectives that only move bytes. All tensors are contiguous."""

    def __init__(self, board: Board, rank: Rank, check: Callable[[], None]) -> None:
        """`check` is called during long waits, and raises once the ranks have stopped."""
        self._check, self._rank = check, rank
        self._aborting: threading.Thread | None = None
        with ThreadPoolExecutor(1) as thread:
            self._groups = {"cpu": thread.submit(_gloo, board, rank).result()}

    def connect_cards(self, board: Board, card: torch.device) -> None:
        """Have NCCL carry the tensors on a card that is this rank's alone.

        NCCL connects, and takes its buffers, at its first use for each size. So this uses it, before memory is planned.
        """
        # Registering a graph's buffers needs them laid out alike on all ranks, and not in expandable segments.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")  # for good, as NCCL reads it only at the first capture
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = FOR_EVER
        defaults = {
            "NCCL_SOCKET_IFNAME": _interface(board.own_address),
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # or torch would end the whole process after an error
        }
        with _environment(defaults):
            self._groups["cuda"] = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", board.store), *self._rank, options)
            # NCCL would wait for ever for a rank that fails now, and cannot be aborted before it has connected.
            on_a_thread(lambda: self._warm_up(card), self._check)

    def gather(self, piece: Tensor, pieces: Tensor) -> None:
        """Fill `pieces` with every rank's `piece`, in their order."""
        if piece.device.type not in self._groups:  # ranks that share a card, which NCCL refuses
            self.gather(piece.cpu(), on_host := torch.empty_like(pieces, device="cpu"))
            pieces.copy_(on_host)
            return
        options = dist.distributed_c10d.AllgatherOptions()
        options.asyncOp = False  # NCCL then uses the current stream, which may be capturing a graph
        self._finish(self._group(piece)._allgather_base(_bytes(pieces), _bytes(piece), options), piece)

    def broadcast(self, tensor: Tensor, wait: bool = True) -> None:
        """Give every rank the leader's tensor. The leader need not `wait` for one that it leaves alone."""
        if tensor.device.type not in self._groups:
            self.broadcast(on_host := tensor.cpu())
            tensor.copy_(on_host)
            return
        options = dist.BroadcastOptions()
        options.rootRank, options.asyncOp = 0, False
        work = self._group(tensor).broadcast([_bytes(tensor)], options)
        if wait:
            self._finish(work, tensor)

    def abort(self) -> None:
        """Make NCCL's kernels give up waiting, and drop the groups.

        That is done on a thread: NCCL's abort ends only after its graphs, and gloo's last operation may never end.
        """

        def drop(groups: dict[str, Any]) -> None:
            if "cuda" in groups:
                groups["cuda"].abort()
            groups.clear()

        groups, self._groups = self._groups, dict.fromkeys(self._groups)
        self._aborting = threading.Thread(target=drop, args=(groups,), name="lanewise transport", daemon=True)
        self._aborting.start()

    def join(self) -> None:
        """Wait for the abort, once. If that thread came back from torch while Python exits, the process would crash."""
        if thread := self._aborting:
            self._aborting = None
            thread.join(_ABORTING_S)

    def join_at_exit(self) -> None:
        if thread := self._aborting:
            atexit.register(thread.join, _ABORTING_S)

    def _warm_up(self, card: torch.device) -> None:
        torch.cuda.set_device(card)
        for size in (16, 1 << 16, 1 << 23):
            pieces = torch.zeros(self._rank.of, size, device=card)
            self.gather(torch.zeros(size, device=card), pieces)
            self.broadcast(pieces)
        torch.cuda.synchronize(card)

    def _group(self, tensor: Tensor) -> Any:
        if (group := self._groups[tensor.device.type]) is None:
            raise Severed("the ranks have stopped")
        return group

    def _finish(self, work: Any, tensor: Tensor) -> None:
        """Wait for a collective of gloo's. One of NCCL's is only queued on the device's stream."""
        while not tensor.is_cuda:
            over = work.is_completed()
            try:
                work.wait(_TICK)
                return
            except RuntimeError as error:
                if over:
                    raise Severed("the connection between the ranks has broken") from error
            self._check()


def _gloo(board: Board, rank: Rank) -> Any:
    """Make gloo's group. Call it on a thread of its own: it changes the scheduling, which gloo's threads inherit.

    One of those spins on a lock that the other holds. Where cores are short and it may preempt that other, an exchange
    takes ten times as long.
    """
    with suppress(AttributeError, OSError):  # Linux alone has it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=board.own_address)]
    options._timeout, options._threads = CONNECTING, 1
    group = dist.ProcessGroupGloo(dist.PrefixStore("gloo", board.store), *rank, options)
    group.set_timeout(FOR_EVER)  # an idle follower waits for its next order; the watch finds ranks that are lost
    return group


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _interface(address: str) -> str:
    """The network interface that has this address, as NCCL names exactly one."""
    named = (name for name, own in psutil.net_if_addrs().items() if any(each.address == address for each in own))
    return "=" + next(named, "lo")


@contextmanager
def _environment(defaults: Mapping[str, str]) -> Iterator[None]:
    """Within this, the variables that the user has not set have these values."""
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]
