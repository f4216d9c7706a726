"""Work is counted, since a clock also shows the machine's load and the garbage collector."""

import sys


def steps(work, within="lanewise."):
    """The calls, lines and returns that `work()` takes on this thread, in the modules whose names begin so."""
    count, earlier = 0, sys.gettrace()

    def step(*_):
        nonlocal count
        count += 1
        return step

    def enter(frame, *_):
        return step() if frame.f_globals.get("__name__", "").startswith(within) else None

    sys.settrace(enter)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count
