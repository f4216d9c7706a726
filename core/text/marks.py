"""Where later prompts are likely to part from this one. State that cannot be cut short is saved at those places."""

from collections.abc import Iterator, Mapping
from itertools import islice, takewhile
from typing import Any

from lanewise.core.text.habits import Habits, common_length
from lanewise.core.text.messages import Turn
from lanewise.core.text.tokenizer import Tokenizer

_OTHER_QUESTION = {"role": "user", "content": "\x7f"}  # starts like no real one


def find_marks(
    tokenizer: Tokenizer, habits: Habits, turns: list[Turn], variables: Mapping[str, Any], tokens: list[int]
) -> tuple[int, ...]:
    """The end of the system text and tools, the first reply to the last question, and the start of this reply."""
    marks = set()
    system = [turn for turn in turns[:1] if turn["role"] == "system"]
    if system or variables.get("tools"):
        other = habits.attempt([*system, _OTHER_QUESTION], variables)
        marks.add(common_length(tokens, tokenizer.encode_quoted(other)))
    since_question = takewhile(lambda turn: turn["role"] != "user", reversed(turns))
    replies = 1 + sum(turn["role"] == "assistant" for turn in since_question)
    header, kept = habits.reply_header
    if starts := list(islice(_from_the_end(header, tokens), replies)):
        marks |= {starts[0] + kept, starts[-1] + kept}
    return tuple(sorted(mark for mark in marks if 0 < mark < len(tokens)))


def _from_the_end(header: tuple[int, ...], tokens: list[int]) -> Iterator[int]:
    for start in reversed(range(len(tokens) if header else 0)):
        if tokens[start] == header[0] and tuple(tokens[start : start + len(header)]) == header:
            yield start
