"""Streamed chats from a process of their own, so that the client takes no time from the server's."""

import asyncio
import json
import multiprocessing
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lanewise.core.client.engine_client import EngineClient
from lanewise.server.listener import listen
from lanewise.server.web import WebServer

Json = dict[str, Any]


@dataclass(frozen=True)
class Reply:
    sent: float
    arrivals: list[float]  # of each frame that has text
    text: str
    usage: Json


@contextmanager
def serving(engine: EngineClient) -> Iterator[Callable[[list[Json]], list[Reply]]]:
    """Serve on loopback, and give a function that sends chats, all at once, and waits for their replies."""
    server, spawn = WebServer(engine), multiprocessing.get_context("spawn")
    with listen("127.0.0.1", 0) as listener, ProcessPoolExecutor(1, spawn) as client:
        address = listener.getsockname()
        thread = threading.Thread(target=server.serve_until_stopped, args=(listener,))
        thread.start()
        try:
            yield lambda chats: client.submit(_chat_all, address, chats).result()
        finally:
            server.should_exit = True
            thread.join()


def steady_speed(replies: list[Reply]) -> float:
    """Tokens a second while every stream was decoding."""
    start, end = max(reply.arrivals[0] for reply in replies), min(reply.arrivals[-1] for reply in replies)
    if end <= start:
        raise RuntimeError("the streams never all ran at once")

    def tokens(reply: Reply) -> float:
        frames = bisect_right(reply.arrivals, end) - bisect_right(reply.arrivals, start)
        return frames * reply.usage["completion_tokens"] / len(reply.arrivals)  # half a character makes no frame

    return sum(map(tokens, replies)) / (end - start)


def _chat_all(address: tuple[str, int], chats: list[Json]) -> list[Reply]:
    async def gather() -> list[tuple[float, list[tuple[float, bytes]]]]:
        return await asyncio.gather(*(_post(address, chat) for chat in chats))

    return [_read(sent, writes) for sent, writes in asyncio.run(gather())]


async def _post(address: tuple[str, int], chat: Json) -> tuple[float, list[tuple[float, bytes]]]:
    """When the request left, and each chunk of the answer with its time. Parsing waits until the clock stops."""
    body = json.dumps({**chat, "stream": True, "stream_options": {"include_usage": True}}).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    sent, writes = time.perf_counter(), []
    reader, writer = await asyncio.open_connection(*address)
    try:
        writer.write(f"{head}\r\n\r\n".encode() + body)
        if not (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
            raise RuntimeError((await reader.read()).decode())
        while size := int(await reader.readline(), 16):
            chunk = await reader.readexactly(size + len(b"\r\n"))
            writes.append((time.perf_counter(), chunk))
    finally:
        writer.close()
    return sent, writes


def _read(sent: float, writes: list[tuple[float, bytes]]) -> Reply:
    arrivals, text, usage = [], "", {}
    for at, write in writes:
        for chunk in (json.loads(line[6:]) for line in write.splitlines() if line.startswith(b"data: {")):
            if "error" in chunk:
                raise RuntimeError(chunk["error"]["message"])
            usage = chunk["usage"] or usage
            for delta in (choice["delta"] for choice in chunk["choices"]):
                if delta.get("content") or delta.get("reasoning_content"):
                    arrivals.append(at)
                    text += delta.get("content") or ""
    if not arrivals:
        raise RuntimeError("a reply had no text")
    return Reply(sent, arrivals, text, usage)
