"""The figures, for people."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from lanewise.bench.drafted import Row
from lanewise.bench.report import Figures
from lanewise.core.messages.summary import CostTable

_SHARES = {"share_of_limit": "{:.0%}", "share_of_prefill": "{:.0%}", "error": "{:+.1%}"}


def as_tables(figures: Figures) -> Group:
    bits = f" at {figures['drafter_bits']} bits" if figures["drafter_bits"] else ""
    ranks = f" in {figures['ranks']} ranks, with the first's limits" if figures["ranks"] > 1 else ""
    parts: list[RenderableType] = [
        f"{figures['model']} ({figures['weights']} weights) on {figures['device']}{ranks}",
        f"Drafters: {', '.join(figures['drafters']) or 'none'}{bits}",
    ]
    for name, value in figures.items():
        if name == "limits":
            parts.append(f"Limits: {value['gb_per_s']:,} GB/s and {value['gflop_per_s']:,} GFLOP/s")
        elif name == "memory":
            sizes = [
                {"part": _words(part.removesuffix("_bytes")), "GiB": round(size / 2**30, 2)}
                for part, size in value.items()
            ]
            parts += _table(name, sizes)
        elif name == "costs":
            lines = CostTable(**value).lines()
            parts += ["\nRound costs in ms, as rows: time", *(f" {streams}: {line}" for streams, line in lines.items())]
        elif name != "drafters" and isinstance(value, list) and value:
            parts += _table(name, value)
    return Group(*parts)


def _table(name: str, rows: Sequence[Row]) -> list[RenderableType]:
    table = Table(box=None)
    for column in rows[0]:
        table.add_column(_words(column), justify="right")
    for row in rows:
        table.add_row(*(Text(_SHARES.get(column, "{}").format(value)) for column, value in row.items()))
    return [f"\n{_words(name).capitalize()}", table]


def _words(name: str) -> str:
    return name.replace("_per_", "/").replace("_", " ")
