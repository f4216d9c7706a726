"""Judges checks in other processes: compilers get every core, and a kernel that kills its process hides nothing."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing import get_context
from types import TracebackType
from typing import Self

import psutil
import torch

from lanewise.core.contract.checks import Check, judge
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.verdicts import Finding, Verdict

_MOST_COMPILERS = 16
_DIED = Verdict(Finding.CRASHED, "its process died")


class Runner:
    """Judges each check once, however many families call for it."""

    def __init__(self) -> None:
        self._verdicts: dict[Check, Verdict] = {}
        self._workers: dict[Rig, ProcessPoolExecutor] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        for worker in self._workers.values():
            worker.shutdown(cancel_futures=True)

    def compile(self, checks: Iterable[Check]) -> None:
        """Build every Triton variant that these need, and settle gate 6 on the way."""
        groups: dict[object, list[Check]] = defaultdict(list)
        for check in dict.fromkeys(checks):
            if check.rig.chip and check not in self._verdicts:
                groups[check.rig.chip, check.case.variants, check.fault].append(check)
        if not groups:
            return
        for rig in {check.rig for group in groups.values() for check in group if check.rig.device}:
            self._worker(rig).submit(_wake, rig)
        with _processes(min(_cores(), _MOST_COMPILERS, len(groups)), interpreted=False) as compilers:
            longest_first = sorted(groups.values(), key=len, reverse=True)
            futures: list[Future[dict[Check, Verdict]]] = [compilers.submit(_compile, group) for group in longest_first]
            for future in futures:
                with suppress(BrokenProcessPool):  # what is left is then judged one check at a time
                    self._verdicts |= future.result()

    def verdict(self, check: Check) -> Verdict:
        if check not in self._verdicts:
            try:
                self._verdicts[check], sound = self._worker(check.rig).submit(_judge, check).result()
            except BrokenProcessPool:
                self._verdicts[check], sound = _DIED, False
            if not sound:
                self._workers.pop(check.rig).shutdown()
        return self._verdicts[check]

    def _worker(self, rig: Rig) -> ProcessPoolExecutor:
        if rig not in self._workers:
            self._workers[rig] = _processes(1, rig.interpreted)
        return self._workers[rig]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1


def _processes(count: int, interpreted: bool) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, get_context("spawn"), _start, (interpreted,))


def _start(interpreted: bool) -> None:
    os.environ["TRITON_INTERPRET"] = str(int(interpreted))  # read as Triton is imported
    torch.set_num_threads(1)


def _wake(rig: Rig) -> None:
    """Open the device while others compile."""
    rig.ops  # noqa: B018


def _compile(checks: Sequence[Check]) -> dict[Check, Verdict]:
    """A check that crashes among the compilers' threads gets no verdict here, and is judged again on its own."""
    for check in {check.case: check for check in checks if check.rig.device}.values():
        _build(check)
    verdicts = {check: judge(check) for check in checks if check.rig.device is None}
    return {check: verdict for check, verdict in verdicts.items() if verdict.finding is not Finding.CRASHED}


def _build(check: Check) -> None:
    from lanewise.core.contract.binaries import build_launchers

    with suppress(Exception), check.planted():  # whatever fails here fails again when it is judged
        build_launchers(Rig(None, check.rig.chip), check.case)


def _judge(check: Check) -> tuple[Verdict, bool]:
    """The verdict, and whether the device can still be used: after an illegal access, a GPU refuses all work."""
    verdict = judge(check)
    try:
        check.rig.settle()
    except RuntimeError as error:
        return Verdict(Finding.CRASHED, verdict.detail or str(error)), False
    return verdict, True
