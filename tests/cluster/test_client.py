"""Real replicas with scripted loops, linked to the client without Ray."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from queue import SimpleQueue

import pytest

from lanewise.cluster.client import ClusterClient
from lanewise.cluster.member import Patience
from lanewise.cluster.replica import Card, Replica
from lanewise.core.errors import SetupError
from lanewise.core.messages.request import TokenScore
from lanewise.core.messages.summary import Summary
from lanewise.core.options import Options
from tests.support.scripted_lanes import BREAKS_THE_LOOP, FAILS_ALONE, NEVER_SPEAKS, eventually

SCRIPT = Options(synthetic="script", parallel=2)
HASTY = Patience(silence_s=5, first_retry_s=0.01, last_retry_s=0.1)


class Wire:
    """A link that can be cut, or made to swallow what the replica says."""

    def __init__(self, tamper=lambda notice: notice):
        self.replica, self.tamper = Replica("tests.support.scripted_lanes:ScriptedLanes"), tamper
        self.cut = self.mute = False
        self.orders, self.options = [], None

    async def run(self, lease, options):
        self.options = options
        if self.cut:
            raise ConnectionError("cut")
        async with aclosing(self.replica.run(lease, options)) as bulletins:
            async for bulletin in bulletins:
                while self.mute:
                    await asyncio.sleep(0.01)
                if self.cut:
                    raise ConnectionError("cut")
                yield [self.tamper(notice) for notice in bulletin]

    async def take(self, lease, orders):
        self.orders += orders
        await self.replica.take(lease, orders)


@pytest.fixture(scope="module")
def pair():
    wires = [Wire(), Wire()]
    with ClusterClient(wires, SCRIPT, patience=HASTY) as client:
        yield client, wires


@pytest.fixture
def cluster(pair):
    client, wires = pair
    for wire in wires:
        wire.cut, wire.mute, wire.tamper = False, False, lambda notice: notice
    eventually(lambda: client.stats.loops == 2 and not client.stats.lanes, 120)
    for wire in wires:
        wire.orders.clear()
    return pair


def start(client, prompt, **controls):
    inbox = SimpleQueue()
    return client.submit(client.prepare(prompt, controls), inbox.put), inbox


def rest(inbox):
    updates = [inbox.get(timeout=120)]
    while not (updates[-1].finish or updates[-1].error):
        updates.append(inbox.get(timeout=120))
    return updates


def tokens_of(updates):
    return [token for update in updates for token in update.tokens]


def test_the_replicas_streams_add_up_and_are_shared_out(cluster):
    client, wires = cluster
    assert client.summary.parallel == 4
    ids = [start(client, [index, 1], seed=NEVER_SPEAKS)[0] for index in range(4)]
    eventually(lambda: sorted(lane.stream_id for lane in client.stats.lanes) == ids)
    assert [len(wire.orders) for wire in wires] == [2, 2]
    for stream_id in ids:
        client.cancel(stream_id)
    eventually(lambda: not client.stats.lanes)


def test_a_next_turn_finds_its_prefix(cluster):
    client, _ = cluster
    for first in (11, 12, 13):
        rest(start(client, [first] * 30, max_tokens=2)[1])
    assert [rest(start(client, [first] * 40, max_tokens=2)[1])[-1].finish.cached_tokens for first in (12, 11)] == [
        30,
        30,
    ]


@pytest.mark.parametrize("fault", ["cut", "mute"])
def test_a_stream_outlives_its_replica_with_no_token_lost_or_repeated(cluster, fault):
    client, wires = cluster
    prompt = list(range(20, 27))
    rest(start(client, prompt, max_tokens=1)[1])
    _, inbox = start(client, prompt, max_tokens=2100)
    updates = [inbox.get(timeout=30) for _ in range(20)]
    home, other = sorted(wires, key=lambda wire: -len(wire.orders))
    setattr(home, fault, True)
    updates += rest(inbox)
    assert tokens_of(updates) == prompt * 300
    assert len(other.orders[0].request.given) >= 19
    assert updates[-1].finish.cached_tokens == updates[0].cached_tokens == 6


def test_a_moved_stream_scores_only_what_its_caller_has_not_had(cluster):
    client, wires = cluster

    def with_scores(notice):
        for update in notice if isinstance(notice, list) else ():
            update.prompt_scores = [TokenScore(-1.0, 1, [])] * 3 * (update.cached_tokens is not None)
        return notice

    inbox = SimpleQueue()
    for wire in wires:
        wire.tamper = with_scores
    stream_id = client.submit(client.prepare(list(range(9)), {}, score_from=2), inbox.put)
    inbox.get(timeout=30)
    home, other = sorted(wires, key=lambda wire: -len(wire.orders))
    home.cut = True
    eventually(lambda: other.orders)
    client.cancel(stream_id)
    assert other.orders[0].request.score_from == 5


def test_an_error_of_one_stream_moves_nothing(cluster):
    client, wires = cluster
    assert rest(start(client, [1], seed=FAILS_ALONE)[1])[-1].error == "the logits are not finite"
    assert sum(len(wire.orders) for wire in wires) == 1


def test_with_no_replica_up_streams_fail_until_one_is_back(cluster):
    client, wires = cluster
    _, inbox = start(client, [1], seed=NEVER_SPEAKS)
    for wire in wires:
        wire.cut = True
    assert rest(inbox)[-1].error == client.outage == "no replica is up"
    assert rest(start(client, [1])[1])[-1].error == "no replica is up"
    wires[1].cut = False
    eventually(lambda: not client.outage, 120)
    assert tokens_of(rest(start(client, [5], max_tokens=3)[1])) == [5, 5, 5]


def test_a_request_that_kills_its_replicas_is_given_up():
    wires = [Wire() for _ in range(4)]
    with ClusterClient(wires, SCRIPT, patience=Patience(first_retry_s=600)) as client:
        assert "the device fell over" in rest(start(client, [1], seed=BREAKS_THE_LOOP)[1])[-1].error
        assert sorted(len(wire.orders) for wire in wires) == [0, 1, 1, 1]
        assert client.outage is None


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [(Card, {"fingerprint": "other"}, "other weights"), (Summary, {"arithmetic": "an abacus"}, "an abacus")],
)
def test_replicas_that_could_answer_differently_are_refused(kind, change, words):
    odd = Wire(lambda notice: replace(notice, **change) if isinstance(notice, kind) else notice)
    with pytest.raises(SetupError, match=rf"replica \d: .*{words}"):
        ClusterClient([Wire(), odd], SCRIPT)


@pytest.mark.parametrize("options", [Options(synthetic="missing"), Options("missing.gguf")])
def test_a_model_that_does_not_load_is_named_with_its_replica(options, tmp_path):
    wire = Wire()
    with pytest.raises(SetupError, match=r"replica 1: missing.*no such"):
        ClusterClient([wire], replace(options, kv_cache_dir=str(tmp_path)))
    assert wire.options.kv_cache_dir == str(tmp_path / "replica-1")
