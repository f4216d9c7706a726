"""Measures the GPU figures of docs/performance.md and the README, and writes them into those files' tables.

    python benchmarks/figures.py measure figures.json [RUN ...]
    python benchmarks/figures.py write figures.json

A run gives the figures of one `lanewise bench`, and the runs of one engine share its start. As many engines as the
card holds are loaded and compiled side by side, and then timed one at a time. A run that fails is reported, and the
rest go on. Runs that the file already holds are skipped, so the measuring can be spread over several sittings. Prose
beside a table is left to its author.
"""

import json
import os
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from dataclasses import replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

from lanewise.bench import report
from lanewise.core.lanes.calibration import calibrate
from lanewise.core.lanes.costs import Costs
from lanewise.core.lanes.loop import Lanes
from lanewise.core.memory.plan import DEPTH
from lanewise.core.messages.summary import CostTable
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble

ROOT = Path(__file__).resolve().parents[1]
DOCS, README = "docs/performance.md", "README.md"
CARD_GIB = 78


class Run(NamedTuple):
    engine: Options
    suite: report.Suite
    survivals: Sequence[float] = ()


def _engine(name: str, gib: int, context: int = 2304, parallel: int = 8, **drafter: Any) -> Options:
    return Options(synthetic=name, device="cuda", gpu_memory=gib, context=context, parallel=parallel, **drafter)


_DFLASH: dict[str, Any] = {"synthetic_drafter": "qwen35-27b-dflash", "drafter_bits": 4}
_27B, _27B_DEEP = _engine("qwen35-27b", 36, parallel=32, **_DFLASH), _engine("qwen35-27b", 28, 34000, 1, **_DFLASH)
_SHORT = report.Suite(streams=(1, 8), rows=(1,), prefill=(512, 2048), tokens=128, depth=128, repeats=3)
_BRIEF, _ONCE = replace(_SHORT, tokens=64), replace(_SHORT, repeats=1)
_DEEP = replace(_ONCE, streams=(1,), depth=32768)
_LONG_PROMPTS = replace(_BRIEF, prefill=(2048,), repeats=2)
RUNS = {
    "27b": Run(_27B, replace(_SHORT, streams=(1, 8, 32), rows=(1, 8, 16, 32, 64, 128))),
    "27b-drafted": Run(_27B, replace(_SHORT, tokens=1024, repeats=4), [0.9]),
    "27b-poorly-drafted": Run(_27B, replace(_ONCE, tokens=384), [0.7, 0]),
    "27b-deep": Run(_27B_DEEP, replace(_DEEP, prefill=(32768,))),
    "27b-deep-drafted": Run(_27B_DEEP, replace(_DEEP, tokens=1024, repeats=4), [0.9]),
    "0.8b": Run(_engine("qwen35-0.8b", 8), _SHORT),
    "laguna": Run(_engine("laguna-xs", 30), _BRIEF),
    "35b": Run(_engine("qwen35-35b-a3b", 30), _BRIEF),
    "deepseek": Run(_engine("deepseek4-flash-half", 60), replace(_LONG_PROMPTS, rows=(6, 16))),
    "ripple": Run(_engine("ripple-65b-nvfp4", 76), replace(_LONG_PROMPTS, rows=(16, 32, 64, 96, 128))),
    "deepseek-deep": Run(_engine("deepseek4-flash-half", 60, 34000, 1), replace(_DEEP, tokens=64, prefill=(512,))),
}

_DENSE, _MIXTURES, _DEEPSEEK = "Dense Qwen3.5", "Mixtures of experts", "DeepSeek-V4-Flash"


class Cell(NamedTuple):
    """A place in a table, and the figure of a run that belongs there."""

    file: str
    heading: str
    row: str  # how its first cell starts
    column: int
    run: str
    section: str
    index: int
    field: str
    number: int = 0  # which of the cell's numbers it is


def cells() -> Iterator[Cell]:
    speeds = {"1 stream": ("decode", 0), "8 streams": ("decode", 1), "Prefill of 512": ("prefill", 0)}
    speeds |= {"Prefill of 2,048": ("prefill", 1)}
    deep = {"1 stream at a depth": ("decode", 0), "Prefill of 32,768": ("prefill", 0)}
    for run, rows in (("27b", speeds | {"32 streams": ("decode", 2)}), ("27b-deep", deep)):
        for row, place in rows.items():
            yield Cell(DOCS, _DENSE, row, 1, run, *place, "tok_per_s")
            yield Cell(DOCS, _DENSE, row, 2, run, *place, "share_of_limit")
    for heading, column, run in ((_DENSE, 4, "0.8b"), (_MIXTURES, 1, "laguna"), (_MIXTURES, 3, "35b")):
        yield from (Cell(DOCS, heading, row, column, run, *place, "tok_per_s") for row, place in speeds.items())
    for heading, run, count in ((_DENSE, "27b", 6), ("Ripple-65B", "ripple", 5)):
        yield from (Cell(DOCS, heading, "ms", 1 + index, run, "rounds", index, "round_ms") for index in range(count))
    yield from _drafted()
    yield from _others()
    readme = {
        "Qwen3.5-27B": "27b",
        "Qwen3.5-35B": "35b",
        "Laguna": "laguna",
        "Ripple": "ripple",
        "DeepSeek": "deepseek",
    }
    for row, run in readme.items():
        for column, place in enumerate((("decode", 0), ("decode", 1), ("prefill", -1)), 1):
            yield Cell(README, "Speed", row, column, run, *place, "tok_per_s")


def _drafted() -> Iterator[Cell]:
    section, fields = "simulated_acceptance", ("drafted_tok_per_s", "ratio", "rows_a_stream", "tokens_a_round")
    rows = {"Simulated survival 0.9": ("27b-drafted", 0, 1), "Simulated survival 0.7": ("27b-poorly-drafted", 0, 2)}
    for label, (run, alone, eight) in (rows | {"Never right": ("27b-poorly-drafted", 1, 3)}).items():
        for row, index in ((label, alone), (f"{label}+", eight)):
            yield from (Cell(DOCS, "Drafted", row, 2 + n, run, section, index, name) for n, name in enumerate(fields))
    for column, name in enumerate(fields, 2):
        yield Cell(DOCS, "Drafted", "The same at a depth", column, "27b-deep-drafted", section, 0, name)
    for index in range(2):
        yield Cell(README, "Speed", "The same with", 1 + index, "27b-drafted", section, index, fields[0])


def _others() -> Iterator[Cell]:
    yield Cell(DOCS, "Ripple-65B", "1 stream", 1, "ripple", "decode", 0, "tok_per_s")
    yield Cell(DOCS, "Ripple-65B", "1 stream", 1, "ripple", "decode", 0, "share_of_limit", 1)
    yield Cell(DOCS, "Ripple-65B", "1 stream", 1, "ripple", "decode", 1, "tok_per_s", 2)
    yield Cell(DOCS, "Ripple-65B", "Prefill", 1, "ripple", "prefill", 0, "tok_per_s")
    yield Cell(DOCS, _DEEPSEEK, "The same at", 1, "deepseek-deep", "decode", 0, "tok_per_s")
    for row, place in {"1 stream": ("decode", 0), "8 streams": ("decode", 1), "Prefill": ("prefill", 0)}.items():
        yield Cell(DOCS, _DEEPSEEK, row, 1, "deepseek", *place, "tok_per_s")
    for index, row in enumerate(("A round of 6", "A round of 16")):
        yield Cell(DOCS, _DEEPSEEK, row, 1, "deepseek", "rounds", index, "round_ms")


def written(text: str, cell: Cell, value: float) -> str:
    """The text with this figure in its cell, to as many places as the one that it replaces, or else to three digits.

    A row is the first under its heading whose label starts so. With a + after that, it is the next one.
    """
    lines = text.split("\n")
    start = next(n for n, line in enumerate(lines) if line.lstrip("#") == f" {cell.heading}")
    at = next(n for n in range(start, len(lines)) if lines[n].startswith(f"| {cell.row.rstrip('+')}"))
    at += cell.row.endswith("+")
    label, *figures = lines[at].removeprefix("|").split("|")
    if numbers := list(re.finditer(r"\d[\d,]*(?:\.(\d+))?(%?)", figures[cell.column - 1])):
        old = numbers[cell.number]
        new = f"{value:,.{len(old[1] or '')}{old[2] or 'f'}}"
        figures[cell.column - 1] = old.string[: old.start()] + new + old.string[old.end() :]
    else:
        figures[cell.column - 1] = f" {value:.3g} " if value < 100 else f" {value:,.0f} "
    lines[at] = "|".join(["", label.replace(" †", ""), *figures])
    return "\n".join(lines)


def write(results: dict[str, Any], root: Path = ROOT) -> None:
    for cell in cells():
        if cell.run in results:
            value, file = results[cell.run][cell.section][cell.index][cell.field], root / cell.file
            file.write_text(written(file.read_text(encoding="utf-8"), cell, value), encoding="utf-8")


_loaded: list[Lanes] = []  # in an engine's own process


def _load(engine: Options, folder: str) -> None:
    os.environ["LANEWISE_CACHE_DIR"] = folder  # rounds that are timed beside other engines' starts must not be kept
    _loaded.append(assemble(engine))


@cache
def _costs(engine: Options) -> CostTable:
    """Timed again, with the card to itself."""
    (lanes,) = _loaded
    return calibrate(lanes.runner, lanes.scheduler.drafters, lanes.summary, DEPTH + engine.budget)


def _figures(run: Run) -> report.Figures:
    (lanes,) = _loaded
    if not run.survivals:
        return report.plain_figures(lanes, run.suite)
    lanes.scheduler.costs = Costs(_costs(run.engine))
    lanes.summary = replace(lanes.summary, costs=_costs(run.engine))
    return report.simulated_figures(lanes, run.suite, run.survivals)


def _groups(engines: Sequence[Options]) -> list[list[Options]]:
    """Engines that fit on the card together, in their order."""
    groups: list[list[Options]] = []
    for engine in engines:
        if not groups or sum(each.gpu_memory or 0 for each in (*groups[-1], engine)) > CARD_GIB:
            groups.append([])
        groups[-1].append(engine)
    return groups


def _outcomes(runs: dict[str, Run]) -> Iterator[tuple[str, Future[report.Figures]]]:
    """Do the runs, and yield each as it ends.

    One that fails may leave its streams open, for which the next would wait for ever. So that engine is started anew.
    """
    processes = {run.engine: ProcessPoolExecutor(1, get_context("spawn")) for run in runs.values()}
    for process in processes.values():
        process.submit(int)  # it starts, and imports what it will need
    failed, postponed = set[Options](), dict[str, Run]()
    for group in _groups([*processes]):
        with tempfile.TemporaryDirectory() as folder:
            starts: dict[Options, Future[Any]] = {each: processes[each].submit(_load, each, folder) for each in group}
            wait(starts.values())
        for name, run in runs.items():
            if run.engine not in group:
                continue
            if starts[run.engine].exception():
                yield name, starts[run.engine]
            elif run.engine in failed:
                postponed[name] = run
            else:
                if (outcome := processes[run.engine].submit(_figures, run)).exception():
                    failed.add(run.engine)
                yield name, outcome
        for engine in group:
            processes[engine].shutdown()
    if postponed:
        yield from _outcomes(postponed)


def measure(file: Path, runs: dict[str, Run]) -> bool:
    """Add the figures of the runs that the file lacks. True if it then has them all."""
    results, start = json.loads(file.read_text()) if file.exists() else {}, time.monotonic()
    file.write_text(json.dumps(results))  # a path that cannot be written fails before any time is spent
    for name, outcome in _outcomes({name: run for name, run in runs.items() if name not in results}):
        if error := outcome.exception():
            traceback.print_exception(error)
        else:
            results[name] = outcome.result()
            file.write_text(json.dumps(results))
        print(f"{time.monotonic() - start:4.0f} s  {name}: {'FAILED' if error else 'measured'}", flush=True)
    return results.keys() >= runs.keys()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", file, *runs] if {*runs} <= RUNS.keys():
            sys.exit(not measure(Path(file), {name: RUNS[name] for name in runs or RUNS}))
        case ["write", file]:
            write(json.loads(Path(file).read_text()))
        case _:
            sys.exit(f"{__doc__}\nThe runs: {', '.join(RUNS)}")
