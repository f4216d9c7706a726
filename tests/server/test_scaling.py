from benchmarks.host_scaling import cases
from tests.support.chat_forms import tokenizer_for
from tests.support.work import steps


def steps_once_warm(work):
    work()
    return steps(work, within="")  # the libraries' too


def test_ten_times_the_prompt_tools_or_turns_take_at_most_ten_times_the_steps():
    counts = {
        name: [*map(steps_once_warm, works)]
        for name, works in cases(tokenizer_for("tagged"), {"words": 200, "tools": 3, "turns": 3})
    }
    assert len(counts) == 9
    assert {name: (few, many) for name, (few, many) in counts.items() if many > 10 * few} == {}
