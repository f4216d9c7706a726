"""Draws what beside_llama_cpp.py measured, as a bar for each ratio. It needs matplotlib.

python benchmarks/plot_beside.py results.csv plot.png
"""

import csv
from itertools import groupby
from pathlib import Path

import typer
from matplotlib.figure import Figure

WIN, LOSS = "#2b7bba", "#d1603d"


def main(results: Path, plot: Path) -> None:
    """A panel for each device."""
    with results.open(newline="") as file:
        panels = [(name, list(rows)) for name, rows in groupby(csv.DictReader(file), lambda row: row["hardware"])]
    heights = [len(rows) + 1 for _, rows in panels]
    figure = Figure((8, 0.6 + 0.26 * sum(heights)), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for axes, (hardware, rows) in zip(column, panels, strict=True):
        ratios = [float(row["Lanewise"]) / float(row["llama.cpp"]) for row in rows]
        names = [f"{row['model']}, {row['work']}" for row in rows]
        axes.bar_label(axes.barh(names, ratios, color=[WIN if r >= 1 else LOSS for r in ratios]), fmt=" %.2f")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(hardware, loc="left", fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        axes.invert_yaxis()
    column[-1].set_xlabel("Lanewise's tok/s over llama.cpp's")
    figure.savefig(plot, dpi=100)


if __name__ == "__main__":
    typer.run(main)
