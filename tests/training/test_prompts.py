"""The prompts that a drafter is trained and measured on."""

import json
import random
from itertools import islice

import pytest

from lanewise.bench.acceptance import LOOP_TOKENS, before_loop
from lanewise.bench.prompts import parse_prompts
from lanewise.core.errors import SetupError
from lanewise.core.family import tokenizer_of
from lanewise.core.options import Options
from lanewise.core.weights.source import open_path
from lanewise.training.prompt_file import PromptFile
from lanewise.training.prompts import Encoder, Prompts
from tests.support.chat_models import chat_model
from tests.support.mutation import CASES, assert_works_or_refuses, mutated, scrambled

CALL = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
LOG = [
    {"role": "user", "content": "Read the file."},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Hello world!"},
    {"role": "assistant", "content": "Done."},
]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = chat_model(tmp_path_factory.mktemp("model"), "llama")
    return Encoder(tokenizer_of(open_path(folder), None), Options(str(folder)))


def parsed(*entries):
    return PromptFile.parse("\n".join(map(json.dumps, entries)), "log.jsonl")


def prompts_of(encoder, context=512, seed="0", warn=pytest.fail):
    return Prompts(encoder, 1 << 20, context, None, seed, warn)


def test_every_form_of_a_question_is_the_same_request(encoder):
    messages = [{"role": "user", "content": "Hello"}]
    forms = ["Hello", {"prompt": "Hello"}, {"text": "Hello"}, messages, {"messages": messages}, {"prompt": messages}]
    found = {encoder.request(parsed(form).training[0].prompt(0)).prompt for form in forms}
    before, after = encoder.frame()
    assert found == {(*before, *encoder.tokenizer.encode("Hello", special_tokens=False), *after)}


def test_an_agents_log_gives_a_prompt_wherever_the_assistant_spoke():
    (line,) = parsed({"messages": LOG}).training
    assert [len(line.prompt(index).messages) for index in range(len(line.ends))] == [1, 3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('"a"\n\n# note\nb\n"c"\n5', r"line 4 of log.jsonl: it is not JSON .*Other bad lines: 6$"),
        ('{"question": "a"}', "line 1 of log.jsonl: it must be"),
        ('" "', "its text is empty"),
        ('[{"role": "system", "content": "a"}]', "none from a user or a tool"),
        ('{"messages": "a"}', "line 1 of log.jsonl: .*messages"),
        ("[" * 100_000, "line 1 of log.jsonl"),
        ("\n// nothing\n", "holds no prompts"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_lines_are_named(text, cause):
    with pytest.raises(SetupError, match=cause):
        PromptFile.parse(text, "log.jsonl")


def test_held_out_prompts_are_never_trained_on_whatever_the_seed_or_the_files_order(encoder):
    texts = [f"What is {number}?" for number in range(40)]
    held = {request.prompt for request in prompts_of(encoder).held_out(parsed(*texts))["held out"]}
    trained = {each.prompt for each in islice(prompts_of(encoder, seed="1").of_file(parsed(*texts[::-1] * 2)), 100)}
    assert held
    assert not held & trained
    assert len(held | trained) == len(texts)


def test_a_prompt_past_the_context_is_skipped_by_its_line(encoder):
    short, long = (parsed(text).training[0] for text in ("Hello", "Hello world! " * 200))
    prompts = prompts_of(encoder, 64, warn=(warnings := []).append)
    assert len(list(islice(prompts.of_file(PromptFile("log.jsonl", [short, long], [])), 5))) == 5
    assert [line[:40] for line in warnings] == ["Skipping a prompt in line 1 of log.jsonl"]
    with pytest.raises(SetupError, match=r"none of the prompts in log.jsonl can be used: line 1"):
        next(prompts.of_file(PromptFile("log.jsonl", [long], [])))


def test_the_target_finishes_a_question_and_is_then_asked_it(encoder):
    question, (before, after) = next(prompts_of(encoder).own(16)), encoder.frame()
    start = question.request.prompt
    assert start[: len(before)] == before != start
    assert question.then([40, 41, *encoder.tokenizer.stop_ids]).prompt == (*start, 40, 41, *after)


def test_a_reply_is_cut_where_it_starts_to_repeat_itself():
    assert before_loop([*range(50), *[7, 8, 9, 99] * LOOP_TOKENS]) == 54
    assert before_loop([*range(LOOP_TOKENS - 1)] * 2) == 2 * (LOOP_TOKENS - 1)


def damaged_lines(*sound):
    rng = random.Random(0)
    for entry in rng.choices(sound, k=CASES):
        yield json.dumps(mutated(entry, rng)) if rng.random() < 0.6 else scrambled(json.dumps(entry), rng, "{}[],:")


def test_a_damaged_line_gives_prompts_or_is_refused(encoder):
    def attempt(text):
        for line in PromptFile.parse(text, "log.jsonl").training:
            assert all(encoder.request(line.prompt(index)).prompt for index in range(len(line.ends)))

    tools = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
    assert_works_or_refuses(attempt, damaged_lines({"prompt": "Hello"}, LOG, {"messages": LOG, "tools": tools}))


def test_a_damaged_line_for_bench_gives_text_or_is_refused():
    def attempt(text):
        assert all(isinstance(own, str) and own for kind in parse_prompts(text, "a.jsonl").values() for own in kind)

    assert_works_or_refuses(attempt, ['{"a": ' + "[" * 100_000, *damaged_lines({"prompt": "Hello", "kind": "prose"})])
