"""Clients that leave, wait long or read slowly."""

import asyncio
import json

import pytest

from lanewise.server.event_stream import send_frames
from lanewise.server.relay import relayed
from tests.support.fakes import fake_lanes
from tests.support.operation import (
    BRIEF,
    CHAT,
    COMPLETIONS,
    HELLO,
    MESSAGES,
    RESPONSES,
    SILENT,
    Turnstile,
    answer,
    is_closed,
    post,
    scripted,
    serving,
)
from tests.support.scripted_lanes import eventually

ENDLESS = {"prompt": "a", "stream": True}
LONG_NAME = "m" * 2000  # every frame has the model's name, so a few hundred fill the sockets' buffers


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decoding"])
def test_a_disconnect_frees_its_stream_within_a_round(stage, stream):
    lanes = fake_lanes(streams=1 if stage == "queued" else 2)
    turnstile = Turnstile(lanes)

    def held():
        stats = lanes.stats()
        return [lane.length < lane.prompt_tokens for lane in stats.lanes], stats.waiting

    with serving(lanes) as served:
        served.connect(post(COMPLETIONS, {"prompt": [1, 2]}))
        turnstile.turn()
        prompt = [3] * (3000 if stage == "prefill" else 2)
        leaver = served.connect(post(COMPLETIONS, {"prompt": prompt, "stream": stream}))
        eventually(lambda: not served.engine._commands.empty())
        turnstile.turn()
        turnstile.turn()
        assert held() == {"queued": ([False], 1), "prefill": ([False, True], 0), "decoding": ([False, False], 0)}[stage]
        leaver.close()
        eventually(lambda: served.metric("open_requests") == 1)
        turnstile.turn()
        assert held() == ([False], 0)
        turnstile.open()


def test_a_disconnect_is_seen_behind_bytes_that_follow_the_request():
    with serving() as served:
        connection = served.connect(post(COMPLETIONS, SILENT))
        eventually(lambda: served.lanes.busy)
        connection.sendall(post(COMPLETIONS, BRIEF))
        served.client.get("/health")
        connection.close()
        eventually(lambda: not served.lanes.busy)


@pytest.mark.parametrize(
    ("path", "body", "keep_alive"),
    [
        (COMPLETIONS, BRIEF, ":"),
        (CHAT, HELLO, ":"),
        (RESPONSES, {"input": "Hello", "max_output_tokens": 16}, "event: response.in_progress"),
        (MESSAGES, HELLO, "event: ping"),
    ],
)
def test_a_stream_whose_round_hangs_gets_headers_then_keep_alives_in_its_own_form(path, body, keep_alive):
    turnstile = Turnstile(lanes := scripted())
    with (
        serving(lanes, keep_alive_s=0.02) as served,
        served.client.stream("POST", path, json=body | {"stream": True}) as response,
    ):
        assert response.headers["content-type"].startswith("text/event-stream")
        lines = response.iter_lines()
        for _ in range(4):
            next(line for line in lines if line.startswith(keep_alive))
        turnstile.open()
        *_, last = filter(None, lines)
        assert any(end in last for end in ("[DONE]", "message_stop", "response.incomplete"))


def test_events_that_make_no_frame_do_not_put_off_a_keep_alive(monkeypatch):
    monkeypatch.setattr("lanewise.server.protocols.completions.Completion.frames", lambda self, event: ())
    with serving(keep_alive_s=0.1) as served:
        response = answer(served.connect(post(COMPLETIONS, ENDLESS)))
        assert response.readline().startswith(b":")
        assert served.lanes.busy
        response.close()


def test_a_slow_reader_stalls_nobody_and_loses_nothing():
    with serving(scripted(name=LONG_NAME), unread_s=60) as served:
        slow = answer(served.connect(post(COMPLETIONS, ENDLESS | {"max_tokens": 900})))
        eventually(lambda: served.lanes.requests and not served.lanes.busy)
        assert served.client.post(COMPLETIONS, json=BRIEF).status_code == 200
        eventually(lambda: served.metric("open_requests") == 1)  # it keeps its place, which bounds such readers
        unsent = max(peer.transport.get_write_buffer_size() for peer in list(served.server.server_state.connections))
        *frames, end = slow.read().decode().split("\n\n")[:-1]
        assert 0 < unsent < sum(map(len, frames)) / 2
        assert "".join(json.loads(frame[6:])["choices"][0]["text"] for frame in frames) == "a" * 900
        assert end == "data: [DONE]"


def test_a_reader_that_has_stopped_is_dropped_and_its_stream_freed():
    with serving(scripted(name=LONG_NAME, context=10**6), unread_s=0.3) as served:
        connection = served.connect(post(COMPLETIONS, ENDLESS))
        eventually(lambda: served.lanes.requests and not served.lanes.busy)
        assert served.metric("open_requests") == 0
        assert is_closed(connection)


def test_frames_that_have_piled_up_go_out_in_one_write():
    writes = []

    async def frames():
        for frame in "abcde":
            yield frame
            await asyncio.sleep(0)

    async def slow_send(message):
        writes.append(message.get("body"))
        for _ in range(20):
            await asyncio.sleep(0)

    asyncio.run(send_frames(frames(), slow_send))
    assert list(filter(None, writes)) == [b"abcde"]


def test_a_rounds_updates_wake_the_event_loop_once(monkeypatch):
    async def wake_ups_and_items():
        loop, wake_ups, items = asyncio.get_running_loop(), [], []
        wake = loop.call_soon_threadsafe
        monkeypatch.setattr(loop, "call_soon_threadsafe", lambda call: wake_ups.append(wake(call)))
        for _ in range(2):
            for stream in range(32):
                relayed(items.append)(stream)
            await asyncio.sleep(0)
        return len(wake_ups), items

    assert asyncio.run(wake_ups_and_items()) == (2, [*range(32)] * 2)
