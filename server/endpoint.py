"""The life of a request with a body, the same in every protocol."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.errors import RequestError
from lanewise.server import event_stream
from lanewise.server.access import Access
from lanewise.server.admission import Admission
from lanewise.server.bodies import parse_json
from lanewise.server.exchange import Event, Exchange, Start
from lanewise.server.faults import fault_of, fault_response, log_fault
from lanewise.server.generation import Generation, prepare
from lanewise.server.ledger import Ledger
from lanewise.server.limits import Limits
from lanewise.server.metrics import Metrics
from lanewise.server.protocols.table import Query
from lanewise.server.response import json_response

T = TypeVar("T")


class Workers(ThreadPoolExecutor):
    """Threads for parsing and tokenising, which would hold up every stream if the event loop did them."""

    def __init__(self, threads: int = 4) -> None:
        super().__init__(threads, "lanewise text")

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(work))


@dataclass(frozen=True)
class Service:
    """What the endpoints share. Queries have threads of their own, so that they never wait behind prompts."""

    engine: EngineClient
    limits: Limits
    admission: Admission
    metrics: Metrics
    access: Access
    ledger: Ledger
    prompt_workers: Workers = field(default_factory=Workers)
    query_workers: Workers = field(default_factory=Workers)
    bulk_workers: Workers = field(default_factory=lambda: Workers(1))  # large queries take turns, and hold up no others


class Endpoint(ABC):
    """An ASGI app, since it has to watch for a disconnect also while it has nothing to send."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HttpRequest(scope, receive, send)
        try:
            self._check_room()
            async with self._service.admission.body(request) as body:
                await _until_disconnect(asyncio.create_task(self._answer(body, request, send)), receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            await fault_response(scope, fault_of(error, self._service.engine))(scope, receive, send)

    @abstractmethod
    def _check_room(self) -> None:
        """Refuse a request that is not worth reading."""

    @abstractmethod
    async def _answer(self, body: bytearray, request: HttpRequest, send: Send) -> None:
        """Send the answer, or raise before any of it is sent."""


async def _until_disconnect(answer: asyncio.Task[None], receive: Receive) -> None:
    end = asyncio.ensure_future(receive())  # the body has been read, so this is the end of the connection or the answer
    try:
        await asyncio.wait([answer, end], return_when=asyncio.FIRST_COMPLETED)
    finally:
        end.cancel()
        interrupted = answer.cancel()
    if not interrupted:
        answer.result()


class QueryEndpoint(Endpoint):
    """Answers at once, whatever the round loop is doing."""

    def __init__(self, service: Service, query: Query) -> None:
        super().__init__(service)
        self._query = query

    def _check_room(self) -> None:
        """A query takes no place in the queue."""

    async def _answer(self, body: bytearray, request: HttpRequest, send: Send) -> None:
        service, engine = self._service, self._service.engine
        workers = service.bulk_workers if len(body) > service.limits.bulk_bytes else service.query_workers
        owner = service.access.owner(request.headers)
        response = await workers.run(lambda: json_response(self._query(engine, parse_json(body), owner)))
        await response(request.scope, request.receive, send)


class ReplyEndpoint(Endpoint):
    def __init__(self, service: Service, protocol: type[Exchange]) -> None:
        super().__init__(service)
        self._protocol = protocol

    def _check_room(self) -> None:
        self._service.admission.check_room()

    async def _answer(self, body: bytearray, request: HttpRequest, send: Send) -> None:
        engine, workers, arrival = self._service.engine, self._service.prompt_workers, time.monotonic()
        owner = self._service.access.owner(request.headers)
        admission, most_echoed = self._service.admission, self._service.limits.echoed_tokens
        with admission.place(), ExitStack() as held:
            exchange = await workers.run(lambda: self._protocol(parse_json(body), engine.summary.name))
            held.enter_context(admission.more_places(exchange.job))
            try:
                prepared = await workers.run(lambda: prepare(engine, exchange.job, owner, most_echoed))
            except RequestError as error:
                if not (refusal := exchange.refusal_stream(fault := fault_of(error, engine))):
                    raise
                log_fault(request.scope, fault)
                response = Response(refusal, media_type=event_stream.MEDIA_TYPE, headers=event_stream.HEADERS)
            else:
                with Generation(engine, exchange.job, prepared, self._service.ledger, owner) as generation:
                    events = _Timed(generation, arrival, self._service.metrics)
                    if exchange.job.stream:
                        return await event_stream.send_frames(self._frames(request.scope, exchange, events), send)
                    reply = [event async for event in events]
                response = await workers.run(lambda: json_response(exchange.whole(reply)))
            return await response(request.scope, request.receive, send)

    async def _frames(self, scope: Scope, exchange: Exchange, events: AsyncIterator[Event]) -> AsyncIterator[str]:
        """The silence that counts is the client's: events that make no frame do not put off a keep-alive."""
        clock, interval = asyncio.get_running_loop().time, self._service.limits.keep_alive_s
        try:
            yield "".join(exchange.opening())
            due = clock() + interval
            while True:
                try:
                    async with asyncio.timeout_at(due):
                        event = await anext(events)
                    frames = "".join(exchange.frames(event))
                except TimeoutError:
                    frames = exchange.keep_alive()
                except StopAsyncIteration:
                    return
                if frames:
                    yield frames
                    due = clock() + interval
        except Exception as error:
            log_fault(scope, fault := fault_of(error, self._service.engine))
            yield exchange.fault_frame(fault)


class _Timed(AsyncIterator[Event]):
    """Passes events on, and records the time to the first part of the reply. A wait may time out and be repeated."""

    def __init__(self, events: AsyncIterator[Event], arrival: float, metrics: Metrics) -> None:
        self._events, self._metrics = events, metrics
        self._arrival: float | None = arrival

    async def __anext__(self) -> Event:
        event = await anext(self._events)
        if self._arrival is not None and not isinstance(event, Start):
            self._metrics.first_token.observe(time.monotonic() - self._arrival)
            self._arrival = None
        return event
