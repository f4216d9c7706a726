"""The room that open requests share. What does not fit is refused before any work is spent on it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from starlette.requests import Request

from lanewise.core.errors import RequestError
from lanewise.server.exchange import Job
from lanewise.server.faults import Refusal
from lanewise.server.limits import Limits


class Admission:
    """For the event loop's thread."""

    def __init__(self, streams: int, limits: Limits) -> None:
        self.places = streams + limits.queue
        self.most_replies = max(streams, limits.queue)  # to one request, which so leaves places for others
        self.taken = 0
        self.draining = False
        self._limits = limits
        self._body_bytes = 0

    def check_room(self) -> None:
        if self.taken >= self.places:
            raise Refusal(429, f"the queue is full, with {self.taken} requests open; try again shortly", "queue_full")

    @contextmanager
    def place(self) -> Iterator[None]:
        """Held from tokenising to the answer's last byte, so the places bound what slow readers can pile up too."""
        self.check_room()
        self.taken += 1
        try:
            yield
        finally:
            self.taken -= 1

    @contextmanager
    def more_places(self, job: Job) -> Iterator[None]:
        """A job that holds a place takes another for each of its further replies."""
        if job.replies > self.most_replies:
            field = "prompt" if job.more_prompts else job.names["n"]
            asked = f"{field} asks for {job.replies} replies (prompts times choices)"
            raise RequestError(field, f"{asked}, and this server's limit is {self.most_replies}; split the request")
        if self.taken + (more := job.replies - 1) > self.places:
            raise Refusal(429, f"the queue has no room for {job.replies} replies; try again shortly", "queue_full")
        self.taken += more
        try:
            yield
        finally:
            self.taken -= more

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytearray]:
        """A request's body, which counts against the limit on all of them for as long as it is held."""
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async for chunk in request.stream():
                self._check_size(len(body) + len(chunk))
                if self._body_bytes + len(chunk) > self._limits.all_bodies_bytes:
                    raise Refusal(429, "the open requests are too large together; try again shortly", "queue_full")
                self._body_bytes += len(chunk)
                body += chunk
            yield body
        finally:
            self._body_bytes -= len(body)

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise Refusal(413, f"the body is larger than {self._limits.body_bytes} bytes", "request_too_large")
