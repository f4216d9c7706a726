"""A further machine's part in tensor parallelism: it runs its ranks for as long as the leader does."""

import threading
from queue import Empty, SimpleQueue

from lanewise.core.errors import GenerationError, SetupError
from lanewise.core.messages.protocol import Report
from lanewise.core.options import Options
from lanewise.core.ranks.board import TICK_S, Board, dist, wait_until
from lanewise.core.ranks.processes import Followers
from lanewise.core.ranks.watch import END, FAILURE
from lanewise.core.startup.meeting import SHAPE
from lanewise.core.startup.placement import check_devices
from lanewise.core.startup.preflight import download

_PATIENCE_S = 60  # with a leader that does not answer
_GONE = "the first rank has gone"


def run_node(options: Options, report: Report) -> None:
    """Returns when the leader stops by choice. Any other end raises, with its cause."""
    check_devices(options := options.of_followers())
    download(options)
    report(f"Waiting for the first rank on {options.master_addr}:{options.master_port}")
    board, ranks = Board.reach(options.master_addr or "", options.master_port, _PATIENCE_S), options.local_ranks
    try:
        _claim(board, options)
        report(f"Running {f'ranks {ranks[0]} to' if len(ranks) > 1 else 'rank'} {ranks[-1]}; the first machine serves")
        cause = _supervise(board, Followers(options, ranks), options.node_rank)
    except dist.DistError:
        cause = _GONE
    if cause:
        raise GenerationError(cause)


def _claim(board: Board, options: Options) -> None:
    """Take this --node-rank. A machine that does not belong is turned away here, before it can disturb the others."""
    wait_until(lambda: board.read(SHAPE), "the first rank has not started")
    if (shape := board.read(SHAPE)) != [options.tensor_parallel, options.nnodes]:
        raise SetupError("the first machine has --tensor-parallel {} --nnodes {}; give all the same".format(*shape))
    if board.store.add(f"node/{options.node_rank}", 1) > 1:
        raise SetupError(f"another machine has joined with --node-rank {options.node_rank}")
    for number in options.local_ranks:  # from now on the leader misses them, even if they never start
        board.post(f"beat/{number}", [0, 0])


def _supervise(board: Board, followers: Followers, node_rank: int) -> str:
    """Wait for the leader to stop, and return why. If this machine is stopped first, tell the leader so.

    A thread does the talking, as a call over a broken link would not return for minutes.
    """
    answers, done = SimpleQueue[str | None](), threading.Event()

    def ask() -> None:
        try:
            while not done.wait(TICK_S):
                if death := followers.death():
                    board.post_first(FAILURE, death)
                answers.put(cause := board.read(END))
                if cause is not None:
                    return
            board.post_first(FAILURE, f"the machine with --node-rank {node_rank} was stopped")
        except dist.DistError:
            answers.put(_GONE)

    (thread := threading.Thread(target=ask, name="lanewise node", daemon=True)).start()
    try:
        return _last_answer(answers)
    finally:
        done.set()
        thread.join(4 * TICK_S)
        followers.kill()


def _last_answer(answers: SimpleQueue[str | None]) -> str:
    """Wait for the cause of the leader's end. Silence is counted in waits, so that a suspension here does not count."""
    silent_s = 0
    while silent_s < _PATIENCE_S:
        try:
            if (cause := answers.get(timeout=1)) is not None:
                return cause
            silent_s = 0
        except Empty:
            silent_s += 1
    return f"the first rank has not answered for {_PATIENCE_S} s"
