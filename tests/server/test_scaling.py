"""Steps of Python are counted, since a clock would make the test depend on the machine."""

import sys

from benchmarks.host_scaling import cases
from tests.support.chat_forms import tokenizer_for


def steps(work):
    count = 0

    def step(*_):
        nonlocal count
        count += 1
        return step

    work()  # fills the caches
    earlier = sys.gettrace()
    sys.settrace(step)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


def test_ten_times_the_prompt_tools_or_turns_take_at_most_ten_times_the_steps():
    counts = {
        name: [*map(steps, works)]
        for name, works in cases(tokenizer_for("tagged"), {"words": 500, "tools": 8, "turns": 8})
    }
    assert len(counts) == 9
    assert {name: (few, many) for name, (few, many) in counts.items() if many > 10 * few} == {}
