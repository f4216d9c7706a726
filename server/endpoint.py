"""The life of a request for a reply, the same in every protocol."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from lanewise.core.errors import GenerationError, RequestError
from lanewise.core.lanes.host import Host
from lanewise.server.bodies import json_response, parse_json
from lanewise.server.exchange import Exchange, Fault
from lanewise.server.generation import Generation, prepare
from lanewise.server.protocols.table import Query, fault_body

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Endpoint:
    """An ASGI app, since it has to watch for a disconnect also while it has nothing to send."""

    def __init__(self, host: Host, protocol: type[Exchange]) -> None:
        self._host = host
        self._protocol = protocol

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(ClientDisconnect):
            body = await HttpRequest(scope, receive).body()
            async with asyncio.TaskGroup() as tasks:
                answer = tasks.create_task(self._answer(body, scope, receive, send))
                await receive()  # the body has been read, so this is the end of the connection or of the answer
                answer.cancel()

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = None
        try:
            exchange = await asyncio.to_thread(lambda: self._protocol(parse_json(body), self._host.summary.name))
            request = await asyncio.to_thread(prepare, self._host, exchange)
            with Generation(self._host, exchange.job, request) as generation:
                if exchange.job.stream:
                    frames = self._frames(exchange, generation)
                    stream = StreamingResponse(frames, media_type="text/event-stream", headers=_STREAM_HEADERS)
                    return await stream.stream_response(send)
                response = json_response(exchange.whole([event async for event in generation.events()]))
        except (RequestError, GenerationError) as error:
            fault = self._fault(error)
            if exchange and (refusal := exchange.refusal_stream(fault)):
                response = Response(refusal, media_type="text/event-stream", headers=_STREAM_HEADERS)
            else:
                response = json_response(fault_body(scope["path"], fault), fault.status)
        return await response(scope, receive, send)

    async def _frames(self, exchange: Exchange, generation: Generation) -> AsyncIterator[str]:
        yield "".join(exchange.opening())
        try:
            async for event in generation.events():
                yield "".join(exchange.frames(event))
        except GenerationError as error:
            yield exchange.fault_frame(self._fault(error))

    def _fault(self, error: RequestError | GenerationError) -> Fault:
        if isinstance(error, RequestError):
            return Fault(400, error.message, error.field, error.code)
        return Fault(503 if self._host.failure else 500, str(error))


class QueryEndpoint:
    """Answers at once, whatever the round loop is doing."""

    def __init__(self, host: Host, query: Query) -> None:
        self._host = host
        self._query = query

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(ClientDisconnect):
            body = await HttpRequest(scope, receive).body()
            try:
                response = json_response(await asyncio.to_thread(lambda: self._query(self._host, parse_json(body))))
            except RequestError as error:
                fault = Fault(400, error.message, error.field, error.code)
                response = json_response(fault_body(scope["path"], fault), fault.status)
            await response(scope, receive, send)
