"""The script that writes the measured figures knows the tables that it writes them into."""

from benchmarks.figures import ROOT, RUNS, cells, written


def test_each_figure_has_a_number_of_its_own_in_the_docs():
    places = set()
    for cell in cells():
        text = (ROOT / cell.file).read_text(encoding="utf-8")
        changed = written(text, cell, 987)
        ((at, line),) = {*enumerate(changed.split("\n"))} - {*enumerate(text.split("\n"))}
        assert "987" in line or "98,700%" in line
        places.add((cell.file, at, cell.column, cell.number))
    assert len(places) == len(list(cells()))
    assert {cell.run for cell in cells()} == RUNS.keys()
