"""Work is counted, since a clock also shows the machine's load and the garbage collector."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace


@contextmanager
def counted():
    """Yields a count of the lines of Lanewise that this thread runs."""
    work, earlier = SimpleNamespace(lines=0), sys.gettrace()

    def count(frame, event, value):
        work.lines += event == "line"
        return count

    def enter(frame, event, value):
        return count if frame.f_globals.get("__name__", "").startswith("lanewise.") else None

    sys.settrace(enter)
    try:
        yield work
    finally:
        sys.settrace(earlier)
