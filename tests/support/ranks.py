"""Ranks as threads, which spares each of them a process's imports."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from copy import copy
from unittest.mock import patch

import torch

from lanewise.core.options import Options
from lanewise.core.ranks.board import Board
from lanewise.core.ranks.group import cause_of
from lanewise.core.ranks.transport import Severed
from lanewise.core.ranks.watch import FAILURE, Progress
from lanewise.core.startup import follower, meeting
from lanewise.core.startup.assembly import assemble
from lanewise.core.weights.cuts import Rank


class FollowerThreads:
    """Real followers, over real gloo. Each ends when the leader drops its connections."""

    def __init__(self, options, numbers):
        for number in numbers:
            threading.Thread(target=self.follow, args=(options, number), name=f"rank {number}", daemon=True).start()

    def follow(self, options, number):
        with suppress(torch.distributed.DistError, Severed):
            board = Board.reach(options.master_addr, options.master_port)
            try:
                follower.prepare(board, Rank(number, options.tensor_parallel), options, Progress()).obey()
            except Severed:
                raise
            except Exception as error:
                board.post_first(FAILURE, f"rank {number} failed: {cause_of(error)}")

    def death(self):
        return None

    def kill(self):
        pass


def in_threads(followers=FollowerThreads):
    return patch.object(meeting, "Followers", followers)


@contextmanager
def split_lanes(ranks, device, **options):
    """On a GPU the ranks are processes, which take turns on the one card."""
    places = {"device": "cpu"} if device == "cpu" else {"target_gpus": ",".join("0" * ranks)}
    with in_threads() if device == "cpu" else nullcontext():
        lanes = assemble(Options(tensor_parallel=ranks, **places, **options))
    try:
        yield lanes
    finally:
        lanes.close()


class _Table:
    """Peers that take turns, each until it has put a value on the table."""

    recordable, sharing = False, 1

    def __init__(self, rank, values, barrier, turn):
        self.rank, self._values, self._barrier, self._turn = rank, values, barrier, turn

    def _all(self, value):
        self._values[self.rank.number] = value
        self._turn.release()
        try:
            self._barrier.wait()
            values = list(self._values)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return values

    def gather(self, piece, pieces):
        pieces.copy_(torch.stack(self._all(piece.clone())))

    def largest(self, values):
        return [max(same) for same in zip(*self._all(values), strict=True)]


def on_each_rank(ranks, ops, work):
    """What `work` returns on so many copies of a back end, which gather from each other without any transport."""
    values, barrier, turn = [None] * ranks, threading.Barrier(ranks), threading.Lock()

    def run(number):
        (own := copy(ops)).join(_Table(Rank(number, ranks), values, barrier, turn))
        try:
            with turn:
                return work(own)
        except threading.BrokenBarrierError:  # by another's error, which is raised
            return None
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(run, range(ranks)))
