"""Measures the GPU figures of docs/performance.md and the README, and writes them into those files' tables.

    python benchmarks/figures.py measure figures.json [RUN ...]
    python benchmarks/figures.py write figures.json

Each run is one `lanewise bench`. One that fails is reported, and the rest go on. Runs that the file already holds are
skipped, so the measuring can be spread over several sittings. Prose beside a table is left to its author.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
DOCS, README = "docs/performance.md", "README.md"

_SHORT, _DEEP = "--context 2304", "--context 34000 --depth 32768 --streams 1 --rows 1 --repeats 1"
_DRAFTED = "qwen35-27b --synthetic-drafter qwen35-27b-dflash --drafter-bits 4 --repeats 1"
RUNS = {
    "27b": f"qwen35-27b {_SHORT} --streams 1,8,32 --rows 1,8,16,32,64,128 --prefill 512,2048",
    "27b-deep": f"qwen35-27b {_DEEP} --prefill 32768",
    "27b-drafted": f"{_DRAFTED} {_SHORT} --survival 0.9 --tokens 1024",
    "27b-poorly-drafted": f"{_DRAFTED} {_SHORT} --survival 0.7,0 --tokens 384",
    "0.8b": f"qwen35-0.8b {_SHORT} --prefill 512,2048",
    "laguna": f"laguna-xs {_SHORT} --tokens 64 --prefill 512,2048",
    "35b": f"qwen35-35b-a3b {_SHORT} --tokens 64 --prefill 512,2048",
    "ripple": f"ripple-65b-nvfp4 {_SHORT} --rows 16,32,64,96,128 --tokens 64 --repeats 2",
    "deepseek": f"deepseek4-flash-half {_SHORT} --rows 6,16 --tokens 64 --repeats 2",
    "deepseek-deep": f"deepseek4-flash-half {_DEEP} --tokens 64",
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
    """The text with this figure in its cell, to as many places as the one that it replaces.

    A row is the first under its heading whose label starts so. With a + after that, it is the next one.
    """
    lines = text.split("\n")
    start = next(n for n, line in enumerate(lines) if line.lstrip("#") == f" {cell.heading}")
    at = next(n for n in range(start, len(lines)) if lines[n].startswith(f"| {cell.row.rstrip('+')}"))
    at += cell.row.endswith("+")
    label, *figures = lines[at].removeprefix("|").split("|")
    old = list(re.finditer(r"\d[\d,]*(?:\.(\d+))?(%?)", figures[cell.column - 1]))[cell.number]
    new = f"{value:,.{len(old[1] or '')}{old[2] or 'f'}}"
    figures[cell.column - 1] = old.string[: old.start()] + new + old.string[old.end() :]
    lines[at] = "|".join(["", label.replace(" †", ""), *figures])
    return "\n".join(lines)


def write(results: dict[str, Any], root: Path = ROOT) -> None:
    for cell in cells():
        if cell.run in results:
            value, file = results[cell.run][cell.section][cell.index][cell.field], root / cell.file
            file.write_text(written(file.read_text(encoding="utf-8"), cell, value), encoding="utf-8")


def measure(file: Path, runs: list[str]) -> bool:
    results = json.loads(file.read_text()) if file.exists() else {}
    for run in (run for run in runs if run not in results):
        command = [sys.executable, "-m", "lanewise", "bench", "--json", "--device", "cuda", "--synthetic"]
        finished = subprocess.run([*command, *RUNS[run].split()], stdout=subprocess.PIPE)
        print(f"{run}: {'FAILED' if finished.returncode else 'measured'}", flush=True)
        if not finished.returncode:
            results[run] = json.loads(finished.stdout)
            file.write_text(json.dumps(results))
    return results.keys() >= {*runs}


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", file, *runs] if {*runs} <= RUNS.keys():
            sys.exit(not measure(Path(file), runs or [*RUNS]))
        case ["write", file]:
            write(json.loads(Path(file).read_text()))
        case _:
            sys.exit(f"{__doc__}\nThe runs: {', '.join(RUNS)}")
