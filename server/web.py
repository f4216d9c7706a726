"""Runs the app until a signal ends it."""

import asyncio
import contextlib
import logging
import socket

import uvicorn

from lanewise.core.lanes.host import Host
from lanewise.server.app import create_app
from lanewise.server.listener import base_url

logger = logging.getLogger(__name__)


class WebServer(uvicorn.Server):
    def __init__(self, host: Host) -> None:
        config = uvicorn.Config(create_app(host), log_level="warning", lifespan="off", timeout_graceful_shutdown=5)
        super().__init__(config)
        self._host = host

    def serve_until_stopped(self, listener: socket.socket) -> None:
        with contextlib.suppress(KeyboardInterrupt):  # uvicorn raises it again once it has shut down
            self.run([listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        summary = self._host.summary
        for listener in sockets or ():
            logger.info("Serving %s on %s at %s", summary.name, summary.device, base_url(listener))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._host.close)  # first, so that open requests end with an error and not a cut
        await super().shutdown(sockets)
