"""Server-sent events on their way to a client that may be slow."""

import asyncio
from collections.abc import AsyncIterator

from starlette.responses import StreamingResponse
from starlette.types import Send

MEDIA_TYPE = "text/event-stream"
HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

_BACKLOG = 256  # frames that are made ahead of the client, and so the most in one write


async def send_frames(frames: AsyncIterator[str], send: Send) -> None:
    """Send the headers at once and each frame as it comes. Those that have piled up go out in one write."""
    backlog: asyncio.Queue[str | None] = asyncio.Queue(_BACKLOG)

    async def fill() -> None:
        async for frame in frames:
            await backlog.put(frame)
        await backlog.put(None)

    async def piles() -> AsyncIterator[str]:
        while True:
            pile = [await backlog.get(), *(backlog.get_nowait() for _ in range(backlog.qsize()))]
            yield "".join(filter(None, pile))
            if pile[-1] is None:
                return

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(fill())
        await StreamingResponse(piles(), media_type=MEDIA_TYPE, headers=HEADERS).stream_response(send)
