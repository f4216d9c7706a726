import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lanewise.core.kernels.cpu import CpuOps, team
from lanewise.core.kernels.cpu.atomics import acquire, release, yield_address
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.team import Launch, shared_team

CROWD = 7  # threads: more than a small machine has cores


@Kernel
def add_total(task, source, out):
    for i in range(len(source)):
        out[task] += source[i]


@Kernel
def handshake(task, flags):
    release(flags, 0, 1)
    while not acquire(flags, 1):
        pass


def chain(widths):
    """Launches in which every task needs all the results of the launch before, and the values that they must give."""
    stages, expected = [torch.ones(1, dtype=torch.int64)], [torch.ones(1, dtype=torch.int64)]
    launches = []
    for width in widths:
        stages.append(torch.zeros(width, dtype=torch.int64))
        expected.append(expected[-1].sum().repeat(width))
        launches.append(Launch(add_total(stages[-2], stages[-1]), width))
    return launches, stages, expected


@pytest.mark.parametrize("threads", [1, 2, CROWD])
def test_each_task_runs_once_and_after_the_launch_before(threads):
    launches, stages, expected = chain([1, 3, 501, 1, 7, 99] * 200)
    shared_team(threads).prepare(launches)()
    assert all(map(torch.equal, stages, expected))


def test_callers_on_several_threads_share_a_team():
    def run(width):
        launches, stages, expected = chain([width, 1, 3] * 50)
        for launch in launches:
            CpuOps(CROWD).launch(launch)
        return all(map(torch.equal, stages, expected))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(run, [5, 33, 101]))


def test_python_runs_while_a_kernel_does():
    flags = torch.zeros(2, dtype=torch.int64)
    caller = threading.Thread(target=shared_team(1).prepare([Launch(handshake(flags), 1)]))
    caller.start()
    while not flags[0]:
        pass
    flags[1] = 1
    caller.join()


def test_a_thread_with_no_work_stops_looking():
    team._follow(torch.zeros(team._BOARD_WORDS, dtype=torch.int64), yield_address()).run()


def test_a_recording_runs_only_when_replayed_and_sees_new_inputs():
    ops, source, out = CpuOps(), torch.tensor([2, 3]), torch.zeros(4, dtype=torch.int64)
    _, replay = ops.record(lambda: ops.launch(Launch(add_total(source, out), 4)))
    assert out.tolist() == [0] * 4
    replay()
    source[0] = 10
    replay()
    assert out.tolist() == [5 + 13] * 4


def test_a_recording_leaves_out_other_threads():
    ops, out = CpuOps(), torch.zeros(1, dtype=torch.int64)
    launch = Launch(add_total(torch.tensor([1]), out), 1)
    with ThreadPoolExecutor(1) as pool:
        _, replay = ops.record(lambda: pool.submit(ops.launch, launch).result())
    assert out.item() == 1
    replay()
    assert out.item() == 1


def test_threads_follow_the_affinity_mask(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    assert CpuOps().threads == 1
