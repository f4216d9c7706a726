from functools import partial
from types import SimpleNamespace

import pytest

from lanewise.core.messages.stats import Lane, Stats, Totals
from tests.support.fakes import VOCAB, Clock, FakeDrafter, continuation, fake_lanes, request


def run(lanes, requests):
    """Each stream's updates, in order."""
    updates = {index: [] for index in range(len(requests))}
    for index, asked in enumerate(requests):
        lanes.submit(index, asked)
    while lanes.busy:
        for update in lanes.advance():
            updates[update.stream_id].append(update)
    return list(updates.values())


def tokens_of(updates):
    return [token for update in updates for token in update.tokens]


def always_right(**fields):
    return fake_lanes(drafters=[FakeDrafter(Clock(), lambda stream: 1.0)], **fields)


def numbered(stop_ids=()):
    """A tokenizer whose every token reads as its id in brackets."""
    pieces = [f"[{token}]".encode() for token in range(VOCAB)]
    return SimpleNamespace(pieces=pieces, piece=pieces.__getitem__, stop_ids=frozenset(stop_ids))


def test_more_requests_than_streams_all_get_their_own_reply():
    lanes = fake_lanes(drafters=[FakeDrafter(Clock(), lambda stream: 0.7)], streams=3)
    requests = [request(range(1, 2 + 30 * index), 10 + index) for index in range(10)]
    for asked, updates in zip(requests, run(lanes, requests), strict=True):
        assert tokens_of(updates) == continuation(asked.prompt, asked.max_tokens)
    assert max(map(len, lanes.runner.rounds)) == 3


def test_a_long_prompt_is_read_in_chunks_while_others_get_a_token_every_round():
    lanes = fake_lanes()
    lanes.submit(0, request())
    lanes.advance()
    lanes.submit(1, request(range(100)))
    assert [[update.stream_id for update in lanes.advance() if update.tokens] for _ in range(4)] == [[0]] * 3 + [[0, 1]]
    assert lanes.runner.rounds[1:] == [[1, 32], [1, 32], [1, 32], [1, 4]]


def test_a_request_waits_for_cache_and_is_not_overtaken():
    lanes = fake_lanes(context=100, cache_tokens=100)
    requests = [request(max_tokens=57), request(max_tokens=57), request(max_tokens=5)]
    for index, asked in enumerate(requests):
        lanes.submit(index, asked)
    assert {update.stream_id for _ in range(57) for update in lanes.advance()} == {0}
    assert {update.stream_id for update in lanes.advance()} == {1, 2}


def test_a_reply_without_a_limit_ends_with_the_context():
    ((*_, last),) = updates = run(always_right(context=50), [request(max_tokens=None)])
    assert (len(tokens_of(updates[0])), last.finish.reason) == (47, "length")


@pytest.mark.parametrize("rounds", [0, 1, 5])
def test_cancelling_frees_the_stream_and_disturbs_no_other(rounds):
    lanes, tokens = always_right(streams=2, context=1000, cache_tokens=1200), []
    lanes.submit(0, request(max_tokens=150))
    lanes.submit(1, request(range(300), None))
    for index in range(200):
        if index == rounds:
            lanes.cancel(1)
        for update in lanes.advance():
            assert update.stream_id == 0 or index < rounds
            tokens += update.tokens if update.stream_id == 0 else []
    assert tokens == continuation((1, 2, 3), 150)
    assert not lanes.busy
    assert lanes.runner.pool.has_room(1200)


@pytest.mark.parametrize("ending", ["stop string", "end of turn", "spelt end of turn", "limit"])
def test_an_end_inside_an_accepted_run_cuts_text_usage_logprobs_and_state_there(ending):
    reply = continuation((1, 2, 3), 5)
    text = "".join(f"[{token}]" for token in reply)
    lanes = always_right(tokenizer=numbered([reply[-1]] if ending == "end of turn" else []))
    stop = (f"][{reply[-1]}",) if ending == "stop string" else ()
    ends = (f"[{reply[-1]}]",) if ending == "spelt end of turn" else ()
    (updates,) = run(lanes, [request(max_tokens=5 if ending == "limit" else 40, stop=stop, ends=ends)])

    before_last = text[: text.rindex("[")]
    expected = {"stop string": before_last[:-1], "limit": text}.get(ending, before_last)
    assert "".join(update.text for update in updates) == expected
    assert tokens_of(updates) == reply
    assert [logprob for update in updates for logprob in update.logprobs] == [-token for token in reply]
    finish = updates[-1].finish
    assert (finish.reason, finish.rounds, finish.accepted) == ("length" if ending == "limit" else "stop", 2, 3)
    assert finish.stop == (stop[0] if stop else None)
    assert list(lanes.runner.histories.values()) == [[1, 2, 3, *reply[:-1]]]


def test_a_request_without_drafts_gets_none_beside_one_with():
    lanes = always_right()
    plain, drafted = run(lanes, [request(draft=False), request()])
    assert tokens_of(plain) == tokens_of(drafted)
    assert (plain[-1].finish.rounds, plain[-1].finish.drafted) == (40, 0)
    assert drafted[-1].finish.rounds == 4


def test_logits_that_are_not_finite_fail_that_request_alone():
    lanes = fake_lanes()

    def spoil(stream, _, outcome):
        if len(stream.tokens) == 9:
            outcome.tokens[0] = -1

    lanes.advance = partial(lanes.advance, spoil)
    broken, sound = run(lanes, [request(range(7), 5), request(range(20), 5)])
    assert broken[-1].error == "the model's logits are not finite after token 9"
    assert tokens_of(sound) == continuation(range(20), 5)


def test_the_stats_count_what_rounds_did_and_show_who_runs_and_waits():
    lanes = always_right(streams=1)
    lanes.submit(7, request())
    lanes.submit(8, request(max_tokens=1))
    lanes.advance()
    assert (lanes.stats().lanes, lanes.stats().waiting) == ((Lane(7, 3, 0, 3, 0, 0),), 1)
    while lanes.busy:
        lanes.advance()
    assert (waited := lanes.stats().totals.waiting_seconds) > 0
    assert lanes.stats() == Stats(totals=Totals(5, 45, 6, 0, 41, 36, 36, 2, waited))


def test_text_that_was_held_back_for_a_stop_is_neither_lost_nor_repeated_when_a_reply_moves():
    reply = continuation((1, 2, 3), 12)
    stops = (f"{reply[2]}][{reply[3]}]never", f"{reply[8]}][{reply[9]}")
    (whole,) = run(fake_lanes(tokenizer=numbered()), [request(stop=stops)])
    assert tokens_of(whole) == reply[:10]
    for cut in range(1, 10):
        (rest,) = run(fake_lanes(tokenizer=numbered()), [request(stop=stops, given=tuple(reply[:cut]))])
        assert [update.text for update in rest] == [update.text for update in whole[cut:]]
        assert rest[-1].finish.stop == stops[1]
