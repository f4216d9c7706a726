"""The process of a rank that follows: it loads its share of the target, and then does what the leader orders."""

import gc
import json
import os
import signal
import sys
import threading
from dataclasses import replace
from typing import NoReturn

from lanewise.core.lanes.split import SplitRunner
from lanewise.core.model import weight_bytes
from lanewise.core.options import Options
from lanewise.core.ranks.board import Board
from lanewise.core.ranks.group import Ranks, cause_of
from lanewise.core.ranks.transport import Severed
from lanewise.core.ranks.watch import FAILURE, Progress, beat
from lanewise.core.startup.fitting import demands_of, fit, memory_of, usage_of
from lanewise.core.startup.loading import TargetLoader, open_model
from lanewise.core.startup.meeting import Wishes, agreed, follow
from lanewise.core.startup.placement import place
from lanewise.core.startup.updating import SplitUpdater
from lanewise.core.weights.cuts import Rank


def main() -> NoReturn:
    """Its options and its number are the first line of its input. It says nothing: errors go to the leader."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # service managers send it to every process, and the server drains
    given, number = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_end_with_parent, name="lanewise parent", daemon=True).start()
    options, progress = Options(**given), Progress()
    board = Board.reach(options.master_addr or "", options.master_port)
    threading.Thread(target=beat, args=(board, number, progress), name="lanewise ranks", daemon=True).start()
    try:
        ranks = prepare(board, Rank(number, options.tensor_parallel), options, progress)
        gc.collect()
        gc.freeze()  # a full collection would walk all that torch imported, in the midst of a round
        ranks.obey()
    except Severed:
        threading.Event().wait()  # another rank has failed, and the leader will end this one
    except Exception as error:
        board.post_first(FAILURE, f"rank {number} failed: {cause_of(error)}")
    finally:
        os._exit(1)


def prepare(board: Board, rank: Rank, options: Options, progress: Progress) -> Ranks:
    """The steps of the leader's start, without all that it does alone."""
    placement = place(options, rank.number)
    (ops,), target = placement.stages, open_model(options.target, options.synthetic, placement.maker)
    loader = TargetLoader(target, options, report=lambda line: None)
    ranks = follow(board, rank, loader, ops, options, progress)
    with ranks.loading():
        stages = loader.stages(placement)
        ranks.share()

        wishes = Wishes(**ranks.share()[0])
        options = replace(options, context=wishes.context, parallel=wishes.parallel, no_prefix_cache=wishes.uncached)
        demands, weights = demands_of(stages, None), weight_bytes(stages)
        limits = agreed(ranks, fit([ops], demands, options, stages[0].model.max_context, wishes.stream_drafts, weights))

        runner = SplitRunner(ranks, stages[0], limits, wishes.sees)
        runner.warm_up()
        SplitUpdater(ranks, target, options, runner)
        ranks.share(usage_of(placement, weights, memory_of(demands, limits)))
    return ranks


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
