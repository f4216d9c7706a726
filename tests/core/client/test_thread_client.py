import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lanewise.core.client.thread_client import ThreadClient
from lanewise.core.errors import GenerationError, ModelError, RequestError, SetupError
from lanewise.core.options import Options
from tests.support.scripted_lanes import BREAKS_THE_LOOP, FAILS_ALONE, ScriptedLanes, eventually, scripted_client


@pytest.fixture
def hosted():
    client, lanes = scripted_client()
    with client:
        yield client, lanes


def start(client, prompt=(1,), **controls):
    return client.updates(client.prepare(prompt, controls))


def tokens(updates):
    return [token for update in updates for token in update.tokens]


def test_callers_on_several_threads_share_the_rounds_of_one_thread(hosted):
    client, lanes = hosted
    endless = start(client)
    next(endless)
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda token: tokens(start(client, [token], max_tokens=20)), range(4)))
    assert replies == [[token] * 20 for token in range(4)]
    assert lanes.widest_round > 1
    assert len(lanes.threads) == 1
    assert threading.current_thread() not in lanes.threads


def test_closing_a_stream_cancels_it(hosted):
    client, lanes = hosted
    endless = start(client)
    next(endless)
    endless.close()
    eventually(lambda: not lanes.busy)


def test_one_failed_stream_leaves_the_loop_running(hosted):
    client, _ = hosted
    with pytest.raises(GenerationError, match="not finite"):
        tokens(start(client, seed=FAILS_ALONE))
    assert tokens(start(client, max_tokens=2)) == [1, 1]


def test_a_broken_loop_fails_open_and_later_streams_with_one_line(hosted):
    client, _ = hosted
    bystander = start(client)
    next(bystander)
    for updates in (start(client, seed=BREAKS_THE_LOOP), bystander, start(client)):
        with pytest.raises(GenerationError, match="RuntimeError: the device fell over"):
            tokens(updates)


def test_closing_the_client_fails_open_streams_and_ends_its_thread(hosted):
    client, lanes = hosted
    endless = start(client)
    next(endless)
    client.close()
    with pytest.raises(GenerationError, match="closed"):
        tokens(endless)
    assert not lanes.threads.pop().is_alive()


@pytest.mark.parametrize(("name", "error"), [("missing", ModelError), ("buggy", SetupError)])
def test_a_load_error_reaches_the_caller(name, error):
    with pytest.raises(error):
        ThreadClient(ScriptedLanes, Options(synthetic=name))


def test_a_request_without_a_seed_gets_a_random_one(hosted):
    client, _ = hosted
    assert len({client.prepare([1], {}).sampling.seed for _ in range(4)}) > 1
    assert client.prepare([1], {"seed": 0}).sampling.seed == 0


@pytest.mark.parametrize("controls", [{"stop": "x"}, {"stop": 3}, {"logit_bias": [1]}, {"top_p": 2}])
def test_a_bad_control_never_reaches_the_loop(hosted, controls):
    with pytest.raises(RequestError) as refusal:
        hosted[0].prepare([1], controls)
    assert [refusal.value.field] == list(controls)
