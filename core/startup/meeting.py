"""How the ranks of tensor parallelism meet: they start, prove that they are alike, and agree on their limits."""

import gc
import hashlib
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from types import TracebackType
from typing import Self

import torch

from lanewise.core.errors import SetupError
from lanewise.core.kernels.ops import Ops
from lanewise.core.messages.protocol import Report
from lanewise.core.options import Options
from lanewise.core.ranks.board import LOOPBACK, Board, wait_until
from lanewise.core.ranks.group import Ranks, check, fail
from lanewise.core.ranks.processes import Followers
from lanewise.core.ranks.watch import Progress, Watch
from lanewise.core.startup.cache_options import cache_flags
from lanewise.core.startup.identity import loader_hash
from lanewise.core.startup.loading import TargetLoader
from lanewise.core.state.limits import Limits
from lanewise.core.version import build_name
from lanewise.core.weights.cuts import Rank

SHAPE = "shape"  # on the board: the leader's --tensor-parallel and --nnodes


@dataclass(frozen=True)
class Wishes:
    """What the leader has planned with, for the followers to plan with too."""

    context: int | None
    parallel: int
    uncached: bool  # it keeps no prefixes
    stream_drafts: int
    sees: bool  # it has a tower


class Leader:
    """Starts this machine's followers. If the start fails within this, on any rank, all end with the first cause."""

    def __init__(self, options: Options) -> None:
        gc.collect()  # a model that was dropped, as by `verify`, would keep the followers and NCCL from its GPUs
        torch.cuda.empty_cache()
        several = options.nnodes > 1
        self._board = Board.host(*((options.master_addr or "", options.master_port) if several else (LOOPBACK, 0)))
        self._board.post(SHAPE, [options.tensor_parallel, options.nnodes])
        self._options = replace(options, master_addr=self._board.store.host, master_port=self._board.store.port)
        followers = Followers(self._options.of_followers(), options.local_ranks[1:])
        self._watch = Watch(self._board, options.tensor_parallel, followers, linger=several)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception):
            if (named := fail(self._watch, error)) is not error:
                raise named from error
        elif error:  # Ctrl-C is no failure, for another machine to report
            self._watch.end()

    def meet(self, loader: TargetLoader, ops: Ops, report: Report) -> Ranks:
        """Post what the followers must match, and wait until all have joined."""
        options = self._options
        if options.nnodes > 1:
            report(f"Hashing the weights, then waiting on {options.master_addr}:{options.master_port} for the others")
        self._board.post("traits", _traits(loader, ops, options))
        return _joined(self._board, Rank(0, options.tensor_parallel), ops, self._watch)


def follow(board: Board, rank: Rank, loader: TargetLoader, ops: Ops, options: Options, progress: Progress) -> Ranks:
    """Join the leader, unless anything that decides a bit differs from its."""
    own = _traits(loader, ops, options)
    wait_until(lambda: board.read("traits"), "the first rank has not started")
    for name, theirs in board.read("traits").items():
        if own[name] != theirs:
            raise SetupError(f"its {name} must be that of rank 0, but it has {own[name]}, and rank 0 has {theirs}")
    return _joined(board, rank, ops, progress)


def agreed(ranks: Ranks, own: Limits) -> Limits:
    """The limits that fit every rank."""
    theirs = ranks.share(asdict(own))
    return Limits(**{name: min(limits[name] for limits in theirs) for name in theirs[0]})


def _joined(board: Board, rank: Rank, ops: Ops, watch: Watch | Progress) -> Ranks:
    """Post which memory this rank uses, wait for all others to do so, and connect to them."""
    card = ops.has_card and str(torch.cuda.get_device_properties(ops.device).uuid)
    board.post(f"home/{rank.number}", card or socket.gethostname())

    def homes() -> Sequence[str]:
        check(watch if isinstance(watch, Watch) else None)
        return [board.read(f"home/{number}") for number in range(rank.of)]

    wait_until(lambda: all(homes()), f"not all of the {rank.of} ranks have come")
    ops.join(ranks := Ranks(board, rank, homes(), ops, watch))
    return ranks


def _traits(loader: TargetLoader, ops: Ops, options: Options) -> dict[str, str]:
    """All that decides a rank's bits. Ranks on one machine open the same files, so only those on several hash them."""
    target, steering = loader.checkpoint, loader.steering(ops)
    hashed = options.nnodes > 1 and not options.synthetic
    weights = target.fingerprint() if hashed else _digest((target.metadata, target.tensors))
    steered = _digest([(layer, steering[layer].fingerprint()) for layer in sorted(steering)])
    return {
        "model": f"weights with the hash {weights[:12]}",
        "build": f"{build_name(ops.compilers)}, loader {loader_hash(loader.family.load)}",
        "kind of device": ops.hardware,
        "cache": " ".join(cache_flags(options)) or "the default one",
        "steering": f"some with the hash {steered[:12]}" if steering else "none",
    }


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
