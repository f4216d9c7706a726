"""uvicorn's HTTP connection, with the limits that it lacks: on their number, and on the time to send and to read."""

import asyncio
import logging
import sys
import time
from http import HTTPStatus
from typing import Any, cast

import h11
from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from lanewise.server.exchange import Fault
from lanewise.server.faults import fault_response, log_fault
from lanewise.server.limits import Limits

logger = logging.getLogger(__name__)

_LINGER_S = 1.0  # closing on unread bytes resets a connection, and the client would lose its answer
_LINGERERS = 64
_SETTLED_S = 1.0  # a connection that has been idle for less may have its request on the way


class Connection(H11Protocol):
    def __init__(self, limits: Limits, most: int, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._limits, self._most = limits, most
        self._answered_at = self._read_at = time.monotonic()
        self._request_due: float | None = None  # while a request is coming in
        self._request_bytes = self._unsent = 0
        self._hung_up_at: float | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self._most and not self._make_room():
            self._hang_up(Fault(503, f"the server has its limit of {self._most} connections", code="overloaded"))
            if len(self.connections) > self._most + _LINGERERS:
                transport.close()

    def data_received(self, data: bytes) -> None:
        if self._hung_up_at is not None:
            return
        if self._answering and self.conn.their_state is not h11.SEND_BODY:
            self.shutdown()  # to hold a pipelined request uvicorn would stop reading, and so miss a disconnect
            return
        super().data_received(data)
        self._time_request(len(data))

    def on_response_complete(self) -> None:
        self._answered_at = time.monotonic()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls this as it handles h11's error, whose words may quote a header, and so a key."""
        error = sys.exception()
        oversized = isinstance(error, h11.RemoteProtocolError) and error.error_status_hint == 431
        cause = f"the headers are larger than {self._limits.head_bytes} bytes" if oversized else "it is not valid HTTP"
        log_fault(self._open_request, Fault(400, cause))
        super().send_400_response(msg)

    def enforce(self, now: float) -> None:
        """End the connection if it is past a limit. To be called several times a second."""
        unsent = self.transport.get_write_buffer_size()
        if not unsent or unsent != self._unsent:
            self._unsent, self._read_at = unsent, now
        if now - self._read_at > self._limits.unread_s:
            logger.warning("Dropped a client that read nothing of its answer for %g s", self._limits.unread_s)
            self.transport.abort()
        elif self._hung_up_at is not None:
            if now - self._hung_up_at > _LINGER_S:
                self.transport.close()
        elif self._request_due is not None:
            if now > self._request_due:
                self._time_out()
        elif not self._answering and now - self._answered_at > self._limits.idle_s:
            self.transport.close()

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _open_request(self) -> Scope:
        return cast(Scope, self.scope) if self._answering else {}

    def _time_request(self, size: int) -> None:
        in_body = self.conn.their_state is h11.SEND_BODY
        if not in_body and not (self.conn.their_state is h11.IDLE and self.conn.trailing_data[0]):
            self._request_due, self._request_bytes = None, 0
            return
        if self._request_due is None:
            self._request_due = time.monotonic() + self._limits.request_s
        self._request_bytes += size
        if self._answering and self._request_bytes <= self._limits.body_bytes:  # a refused body earns no time
            self._request_due += size / self._limits.body_bytes_per_s

    def _time_out(self) -> None:
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            self._hang_up(Fault(408, "the request was sent too slowly", code="request_timeout"))
        else:
            self.transport.close()

    def _make_room(self) -> bool:
        """Close the connection that has gone longest without a request, if any has none."""
        others = (other for other in self.connections if isinstance(other, Connection))
        idle = [other for other in others if not (other._answering or other._unsent or other.transport.is_closing())]
        oldest = min(idle, key=lambda other: other._answered_at, default=self)
        if time.monotonic() - oldest._answered_at < _SETTLED_S:
            return False
        oldest.transport.abort()
        return True

    def _hang_up(self, fault: Fault) -> None:
        """Answer in the app's place, which has heard of this request's head at most."""
        response = fault_response(self._open_request, fault)
        status = f"HTTP/1.1 {fault.status} {HTTPStatus(fault.status).phrase}".encode()
        headers = [b"%s: %s" % header for header in response.raw_headers]
        self.transport.write(b"\r\n".join([status, *headers, b"connection: close", b"", response.body]))
        self._hung_up_at = time.monotonic()
