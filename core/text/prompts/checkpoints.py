"""Where later prompts are likely to part from this one. State that cannot be cut short is saved at those places."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, pairwise, takewhile
from weakref import WeakKeyDictionary

from lanewise.core.errors import RequestError
from lanewise.core.text.prompts.caps import ASK, caps_of, common_length
from lanewise.core.text.prompts.messages import Turn
from lanewise.core.text.prompts.turns import in_accepted_order
from lanewise.core.text.tokenizer import Tokenizer

_OTHER_QUESTION = {"role": "user", "content": "\x7f"}  # starts like no real one

_headers: WeakKeyDictionary[Tokenizer, tuple[tuple[int, ...], int]] = WeakKeyDictionary()


def find_checkpoints(
    tokenizer: Tokenizer,
    turns: list[Turn],
    has_tools: bool,
    tokens: list[int],
    encode: Callable[[list[Turn]], list[int]],
) -> tuple[int, ...]:
    """The lengths of a prompt at which the cache should keep state.

    The end of the system text and tools, the first reply to the last question, and the start of this reply. `encode`
    gives the prompt of other turns under the same settings.
    """
    checkpoints, caps = set(), caps_of(tokenizer.chat_template or "")
    system = list(takewhile(lambda turn: turn["role"] == "system", turns))
    if system or has_tools:
        with suppress(RequestError):
            checkpoints.add(common_length(tokens, encode([*system, _OTHER_QUESTION])))
    since_question = takewhile(lambda turn: turn["role"] != "user", reversed(in_accepted_order(turns, caps)[0]))
    replies = 1 + sum(turn["role"] == "assistant" for turn in since_question)
    if tokenizer not in _headers:
        _headers[tokenizer] = _reply_header(tokenizer)
    header, kept = _headers[tokenizer]
    if replies > 1 and (ending := _result_ending(tokenizer, header)):
        replies = 1  # they share a header
        checkpoints |= set(islice(_from_the_end(ending, tokens), 1))
    find = _runs_from_the_end if tokenizer.markup.channels else _from_the_end
    if starts := list(islice(find(header, tokens), replies)):
        checkpoints |= {starts[0] + kept, starts[-1] + kept}
    return tuple(sorted(checkpoint for checkpoint in checkpoints if 0 < checkpoint < len(tokens)))


def _reply_header(tokenizer: Tokenizer) -> tuple[tuple[int, ...], int]:
    """The tokens that start every reply, new or old, and how many of them are never a prompt's last.

    Replies that start in different ways show which tokens may merge with what follows them.
    """
    caps = caps_of(tokenizer.chat_template or "")

    def encode(turns: list[Turn], **variables: bool) -> list[int]:
        return tokenizer.encode_quoted(caps.attempt(turns, {**tokenizer.named_tokens, **variables}))

    shared, shortest = [], []
    for thinking in (False, True):
        asked = encode([ASK], enable_thinking=thinking, add_generation_prompt=False)
        prompt = encode([ASK], enable_thinking=thinking)
        replies = [{"role": "assistant", "content": start + "x"} for start in ("", " ", "\n\n", "<", ".")]
        end = min(common_length(prompt, encode([ASK, reply, ASK], enable_thinking=thinking)) for reply in replies)
        start = max(0, min(common_length(prompt, asked), end - 1))  # a reply may have no header but the turn's end
        shared.append(prompt[start:end])
        shortest.append(len(prompt) - start)
    header = tuple(shared[0][: common_length(*shared)])
    return header, min(len(header), min(shortest) - 1)


def _result_ending(tokenizer: Tokenizer, header: tuple[int, ...]) -> tuple[int, ...]:
    """The last token of a tool's result, if the reply goes on from there without a header of its own."""
    loop = caps_of(tokenizer.chat_template or "").tool_loop
    tokens = tokenizer.encode_quoted(loop.rpartition("Done.")[2])
    return () if not header or any(True for _ in _from_the_end(header, tokens)) else tuple(tokens[-1:])


def _runs_from_the_end(header: tuple[int, ...], tokens: list[int]) -> Iterator[int]:
    """In channels, a reply is a run of messages that all have the header."""
    for start, before in pairwise(_from_the_end(header[:1], tokens)):
        if tuple(tokens[start : start + len(header)]) == header != tuple(tokens[before : before + len(header)]):
            yield start


def _from_the_end(header: tuple[int, ...], tokens: list[int]) -> Iterator[int]:
    for start in reversed(range(len(tokens) if header else 0)):
        if tokens[start] == header[0] and tuple(tokens[start : start + len(header)]) == header:
            yield start
