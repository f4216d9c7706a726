"""Grammars and budgets for reasoning, obeyed by the real loop on a random model, whose free draws break them."""

import json
import re
import threading
from dataclasses import replace

import pytest
import torch

from lanewise.core.lanes.guide import Guide
from lanewise.core.messages.request import Request, Sampling, Thinking
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.text.grammars import matcher
from lanewise.verify.scripted import ScriptedDrafter
from lanewise.verify.tracing import difference, rescheduled, solo, trace
from tests.support.chat_models import chat_model

GRAMMAR = r'start: "{\"description\": \"" /[a-z ]{3,12}/ "\", \"properties\": [" /[1-9]/ (", " /[1-9]/){2,5} "]}"'
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.02},
    {"temperature": 0.6, "repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3},
]


@pytest.fixture(scope="module")
def lanes(tmp_path_factory, device):
    return assemble(Options(str(chat_model(tmp_path_factory.mktemp("model"))), device=device, context=256))


def text_of(lanes, tokens):
    return b"".join(map(lanes.tokenizer.piece, tokens)).decode(errors="replace")


def thinking(lanes, budget, opener=""):
    return Thinking(opener, ("</think>",), budget, tuple(lanes.tokenizer.encode("\n</think>\n\n")))


def guided(count, **fields):
    return [Request((5, 6, seed), Sampling(seed, **SAMPLINGS[seed % 4]), 80, **fields) for seed in range(count)]


def test_replies_follow_their_grammar_and_end_with_it(lanes):
    for found in solo(lanes, guided(8, grammar=GRAMMAR)):
        assert list(json.loads(text_of(lanes, found.tokens))) == ["description", "properties"]
        assert found.finish.reason == "stop"


def test_a_draw_that_was_made_again_reports_the_unfiltered_logprob(lanes):
    (found,) = solo(lanes, guided(1, grammar=GRAMMAR))
    logits = torch.stack([*found.logits.values()])
    assert logits.argmax(1).tolist() != found.tokens
    torch.testing.assert_close(torch.tensor(found.logprobs), logits.log_softmax(1)[range(len(logits)), found.tokens])


@pytest.mark.parametrize("streams", [1, 8])
@pytest.mark.parametrize("drafts", ["scripted", "own"])
def test_guided_replies_are_drafted_and_equal_plain_ones(lanes, streams, drafts):
    requests = guided(streams, grammar=GRAMMAR)
    requests[1::3] = guided(streams, thinking=thinking(lanes, 5))[1::3]
    plain = solo(lanes, requests)
    scripted = ScriptedDrafter([found.tokens for found in plain], lanes.summary.vocab, 0)
    drafted = trace(rescheduled(lanes, [scripted] if drafts == "scripted" else lanes.scheduler.drafters), requests)
    assert [difference(*pair) for pair in zip(drafted, plain, strict=True)] == [None] * streams
    assert sum(found.finish.accepted for found in drafted) > 0


def test_a_grammar_that_cannot_be_followed_fails_its_stream_alone(lanes):
    sound, other = guided(2, grammar=GRAMMAR)
    found = trace(rescheduled(lanes, lanes.scheduler.drafters), [sound, replace(other, grammar="start: missing")])
    assert (found[0].finish.reason, found[1].finish) == ("stop", None)
    assert re.search("grammar.*missing", found[1].error)


def test_a_crash_of_the_grammars_compiler_fails_its_stream_alone(lanes, monkeypatch):
    crashing, other = guided(2, grammar=GRAMMAR)
    requests = [crashing, replace(other, grammar=None)]
    monkeypatch.setattr(matcher, "start_matcher", lambda *_, **__: 1 / 0)
    failed, served = trace(rescheduled(lanes), requests)
    assert re.search("grammar.*ZeroDivisionError", failed.error)
    assert difference(served, *solo(lanes, requests[1:])) is None
    assert len(lanes.runner.pool._free_slots) == lanes.summary.parallel


def test_others_start_and_finish_while_a_grammar_compiles_and_no_round_compiles(lanes, monkeypatch):
    slow, other, gone = guided(3, grammar=GRAMMAR)
    requests = [replace(slow, grammar=GRAMMAR + "\n# slow"), other, replace(gone, grammar=GRAMMAR + "\n# slow")]
    plain, release, threads, compile_ = solo(lanes, requests[:2]), threading.Event(), set(), matcher.start_matcher

    def slowly(trie, grammar, **options):
        threads.add(threading.current_thread())
        assert not grammar.endswith("slow") or release.wait(10)
        return compile_(trie, grammar, **options)

    monkeypatch.setattr(matcher, "start_matcher", slowly)
    served, tokens = rescheduled(lanes, lanes.scheduler.drafters), {}
    for index, request in enumerate(requests):
        served.submit(index, request)
    served.cancel(2)
    while served.busy:
        for update in served.advance():
            tokens.setdefault(update.stream_id, []).extend(update.tokens)
            if update.finish:
                release.set()
    assert list(tokens.items()) == [(1, plain[1].tokens), (0, plain[0].tokens)]
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_reasoning_is_closed_when_its_budget_is_spent_and_the_reply_goes_on(lanes, budget):
    letters = dict.fromkeys(lanes.tokenizer.encode("abc"), 100)
    (found,) = solo(lanes, [Request((5,), Sampling(0, logit_bias=letters), 20, thinking=thinking(lanes, budget))])
    closing = thinking(lanes, budget).closing
    assert tuple(found.tokens[budget : budget + len(closing)]) == closing
    assert re.fullmatch(r"[abc]*\n</think>\n\n[abc]+", text_of(lanes, found.tokens))
    assert found.finish.reasoning_tokens == budget + 2


def pushed(lanes, text, rule):
    guide = Guide(Request((1,), Sampling(0), thinking=rule), lanes.tokenizer)
    for token in text if isinstance(text, list) else lanes.tokenizer.encode(text):
        guide.push(token)
    return guide


@pytest.mark.parametrize(
    ("opener", "reasoning", "rest"),
    [
        ("", "Hello</think>", "Yes"),
        ("<think>", "\n<think>Hello</think>", "Yes"),
        ("<think>", "", "Yes <think>Hello world"),
    ],
)
def test_only_the_tokens_of_reasoning_count_and_are_held_to_the_budget(lanes, opener, reasoning, rest):
    count = len(lanes.tokenizer.encode(reasoning))
    guide = pushed(lanes, reasoning + rest, thinking(lanes, count, opener))
    assert (guide.reasoning_tokens, guide.forced()) == (count, [])


def test_the_budget_does_not_cut_a_character_in_two(lanes):
    *start, last = lanes.tokenizer.encode("😀")
    guide = pushed(lanes, start, rule := thinking(lanes, 1))
    assert guide.allows(last)
    guide.push(last)
    assert guide.forced() == list(rule.closing)


def test_a_guided_reply_goes_on_from_any_of_its_tokens(lanes):
    for found in solo(lanes, [*guided(4, grammar=GRAMMAR)[2:], *guided(1, thinking=thinking(lanes, 5))]):
        cuts = range(1, min(len(found.tokens), 30))
        moved = [replace(found.request, given=tuple(found.tokens[:cut])) for cut in cuts]
        rests = trace(rescheduled(lanes, lanes.scheduler.drafters), moved)
        assert [rest.tokens for rest in rests] == [found.tokens[cut:] for cut in cuts]
        assert {rest.finish.reasoning_tokens for rest in rests} == {found.finish.reasoning_tokens}
