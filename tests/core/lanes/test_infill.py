"""llama.cpp's infill sampler, and the limits on a reply's lines."""

import math
from collections import Counter

import pytest

from lanewise.core.lanes.infill import InfillText, draw_infill
from lanewise.core.messages.request import InfillRules, Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.text.markup import no_markup
from lanewise.verify.scripted import ScriptedDrafter
from lanewise.verify.tracing import difference, rescheduled, solo, trace
from tests.support.chat_models import chat_model, chat_tokenizer
from tests.support.chat_templates import PLAIN

WORDS = ["", "re", "return", "x", "y", "z", "u", "v"]  # the first ends the reply


def drawn(chances, seeds=40, top_p=1.0):
    top = [(WORDS.index(word), math.log(chance)) for word, chance in chances.items()]
    samplings = [Sampling(seed, top_p=top_p) for seed in range(seeds)]
    return Counter(WORDS[draw_infill(top, each, 3, lambda token: WORDS[token].encode(), {0})] for each in samplings)


@pytest.mark.parametrize(
    ("chances", "top_p", "words"),
    [
        ({"x": 0.8, "": 0.2}, 1, {""}),  # a likely end is taken
        ({"x": 0.8, "": 0.2}, 0.7, {"x"}),  # but not one that top-p has dropped
        (dict.fromkeys(["re", "x", "y", "z", "u", "v"], 1 / 6), 1, {""}),  # no text is likely enough
        ({"x": 0.19, "return": 0.18, "y": 0.17, "z": 0.16, "u": 0.15, "re": 0.15}, 1, {"return"}),  # with "re", it is
        ({"x": 0.75, "y": 0.25}, 1, {"x"}),  # under a third, of two
    ],
)
def test_the_sampler_offers_only_text_that_is_likely(chances, top_p, words):
    assert drawn(chances, top_p=top_p).keys() == words


def test_what_the_sampler_leaves_is_drawn_by_its_chance():
    assert 560 < drawn({"x": 0.6, "y": 0.4}, seeds=1000)["x"] < 640


@pytest.mark.parametrize(
    ("rules", "shown", "cut"),
    [
        (InfillRules(), "a\n  b\n\n\t c\n d\n  ", False),
        (InfillRules(indent=2), "a\n  b\n\n\t c\n", True),
        (InfillRules(seconds=3.5), "a\n  b\n", True),
    ],
)
def test_a_reply_ends_before_a_shallow_line_or_after_a_late_one(rules, shown, cut):
    tokenizer, tokens = chat_tokenizer(PLAIN, no_markup), []
    text, found = InfillText(tokenizer, Request((1,), Sampling(0)), rules, clock=lambda: len(tokens)), ""
    for character in "a\n  b\n\n\t c\n d\n  ":
        tokens += tokenizer.encode_fragment(character)
        found += text.push(tokens[-1])
    assert (found + text.flush(), bool(text.stopped)) == (shown, cut)


def test_with_the_sampler_drafted_equals_plain_and_logprobs_are_the_models(tmp_path, device):
    lanes = assemble(Options(str(chat_model(tmp_path, "llama")), device=device, context=64, parallel=2))
    rules = InfillRules(cautious=True)
    requests = [Request((1, 2, 3), Sampling(seed, top_k=3), 12, infill=rules) for seed in range(2)]
    plain = solo(lanes, requests)
    drafter = ScriptedDrafter([found.tokens for found in plain], lanes.summary.vocab, 0)
    drafted = trace(rescheduled(lanes, [drafter]), requests)
    assert [difference(*pair) for pair in zip(drafted, plain, strict=True)] == [None] * 2
    assert sum(found.finish.accepted for found in drafted) > 0
    (scored,) = solo(lanes, [Request(plain[0].sequence, Sampling(0), 0, score_from=3)])
    assert scored.logprobs == plain[0].logprobs
    assert plain[0].tokens != solo(lanes, [Request((1, 2, 3), Sampling(0, top_k=3), 12)])[0].tokens
