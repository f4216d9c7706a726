"""The script that writes the measured figures knows their tables, and outlives a run that fails."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import figures
from benchmarks.figures import ROOT, RUNS, cells, measure, written


def test_each_figure_has_a_number_of_its_own_in_the_docs():
    places = set()
    for cell in cells():
        text = (ROOT / cell.file).read_text(encoding="utf-8")
        changed = written(text, cell, 987_654)  # which no figure is
        ((at, line),) = {*enumerate(changed.split("\n"))} - {*enumerate(text.split("\n"))}
        assert "987,654" in line or "98,765,400%" in line
        places.add((cell.file, at, cell.column, cell.number))
    assert len(places) == len(list(cells()))
    assert {cell.run for cell in cells()} == RUNS.keys()


@pytest.fixture
def starts(monkeypatch):
    """The engines that were started. Laguna's does not start, and "27b" leaves its engine unusable."""
    started, own = [], threading.local()

    def load(engine, folder):
        started.append(engine)
        own.usable = True
        if engine == RUNS["laguna"].engine:
            raise RuntimeError("no start")

    def run_figures(run):
        own.usable &= run != RUNS["27b"]
        if not own.usable:
            raise RuntimeError("streams were left open")
        return {"tokens": run.suite.tokens}

    monkeypatch.setattr(figures, "ProcessPoolExecutor", lambda workers, context: ThreadPoolExecutor(workers))
    monkeypatch.setattr(figures, "_load", load)
    monkeypatch.setattr(figures, "_figures", run_figures)
    return started


def test_a_failure_is_reported_and_spoils_no_other_run(starts, tmp_path, capsys):
    assert not measure(file := tmp_path / "figures.json", RUNS)
    assert RUNS.keys() - json.loads(file.read_text()).keys() == {"27b", "laguna"}
    assert [starts.count(RUNS[name].engine) for name in ("27b", "27b-deep", "laguna")] == [2, 1, 1]
    assert capsys.readouterr().err.count("Traceback") == 2


def test_a_file_that_cannot_be_written_is_refused_before_any_start(starts, tmp_path):
    with pytest.raises(FileNotFoundError):
        measure(tmp_path / "missing" / "figures.json", RUNS)
    assert not starts
