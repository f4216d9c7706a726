"""Runs the app until a signal ends it."""

import asyncio
import gc
import logging
import math
import signal
import socket
import time
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import cast

import uvicorn

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.errors import GenerationError
from lanewise.server.access import Access
from lanewise.server.admission import Admission
from lanewise.server.app import create_app
from lanewise.server.connection import Connection
from lanewise.server.limits import Limits
from lanewise.server.listener import base_url

logger = logging.getLogger(__name__)

_LAST_WORDS_S = 1.0  # for clients to take their errors once the engine is closed


class WebServer(uvicorn.Server):
    def __init__(self, engine: EngineClient, access: Access | None = None, limits: Limits | None = None) -> None:
        self._engine, self._limits = engine, limits or Limits()
        if engine.summary.images:
            self._limits = replace(self._limits, body_bytes=self._limits.image_body_bytes)
        self._admission = Admission(engine.summary.parallel, self._limits)
        self._drained_by = math.inf
        self._ends_with_engine = False
        self._death: str | None = None  # why the engine died, if it did before it was closed
        connection = partial(Connection, self._limits, self._admission.places + self._limits.spare_connections)
        config = uvicorn.Config(
            create_app(engine, access or Access(), self._limits, self._admission),
            http=cast(type[asyncio.Protocol], connection),
            loop="asyncio",  # also where another package has installed uvloop
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_level="error",  # its warnings are of requests that the connection logs with their cause
            access_log=False,
            timeout_keep_alive=math.ceil(self._limits.idle_s),
            timeout_graceful_shutdown=5,
            h11_max_incomplete_event_size=self._limits.head_bytes,
        )
        super().__init__(config)

    def serve_until_stopped(self, listener: socket.socket) -> None:
        """Returns after a signal. If the engine dies, this raises once the open requests have had their errors."""
        self._ends_with_engine = True
        gc.freeze()  # a full collection would walk all that torch imported, while every stream waits
        self.run([listener])
        if self._death:
            raise GenerationError(f"the engine died: {self._death}")

    def drain(self) -> None:
        """Refuse new requests, and stop once the open ones have finished or their time is up."""
        self._admission.draining = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again afterwards: an orderly end has status 0."""
        if sig != signal.SIGTERM or self._admission.draining:
            self.should_exit = True
        self.drain()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        summary = self._engine.summary
        drafters = f"drafter {' and '.join(summary.drafters)}" if summary.drafters else "no drafter"
        setup = f"{summary.name} on {summary.device}, context {summary.context}, {drafters}"
        for listener in sockets or ():
            logger.info("Serving %s, at %s", setup, base_url(listener))

    async def on_tick(self, counter: int) -> bool:
        now = time.monotonic()
        for connection in self._connections():
            connection.enforce(now)
        if self._ends_with_engine and self._engine.failure:
            self._death = self._engine.failure
            self.drain()
        return await super().on_tick(counter) or (self._admission.draining and self._drained(now))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._engine.close)  # first, so that open requests end with an error and not a cut
        asyncio.get_running_loop().call_later(_LAST_WORDS_S, self._cut_connections)
        await super().shutdown(sockets)

    def _drained(self, now: float) -> bool:
        if self._drained_by == math.inf:
            self._drained_by = now + self._limits.drain_s
            logger.info("Stopping; open requests have %g s to finish, or until a second signal", self._limits.drain_s)
        unsent = any(connection.transport.get_write_buffer_size() for connection in self._connections())
        return now > self._drained_by or not (self.server_state.tasks or unsent)

    def _cut_connections(self) -> None:
        for connection in self._connections():
            connection.transport.abort()

    def _connections(self) -> list[Connection]:
        return cast(list[Connection], list(self.server_state.connections))
