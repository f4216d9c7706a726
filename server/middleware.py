"""What every request passes on its way to a route. Plain ASGI, which adds no task or copy to a stream."""

import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lanewise.server.access import Access
from lanewise.server.admission import Admission
from lanewise.server.exchange import Fault
from lanewise.server.faults import fault_response, log_fault
from lanewise.server.metrics import Metrics

_CLIENT_LEFT = 499  # as nginx logs it


def single_slashes(path: str) -> str:
    return re.sub("/{2,}", "/", path)


class SingleSlashes:
    """A base URL that ends in a slash doubles it. This comes first, so that all the rest sees one path."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = single_slashes(scope["path"])  # in place, since the connection reads it too
        await self._app(scope, receive, send)


class _LoggedCors(CORSMiddleware):
    def preflight_response(self, request_headers: Headers) -> Response:
        response = super().preflight_response(request_headers)
        if response.status_code >= 400:
            log_fault({}, Fault(response.status_code, bytes(response.body).decode()))
        return response


class Cors:
    """Only an origin that is named may send credentials. One that is not allowed is left for the guard to refuse."""

    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        self._apps = {
            origin: _LoggedCors(
                app,
                [origin],
                allow_methods=["*"],
                allow_headers=["*"],
                allow_credentials=origin != "*",
                expose_headers=["Retry-After"],
            )
            for origin in origins
        }
        self._otherwise = self._apps.get("*", app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._apps.get(Headers(scope=scope).get("origin", ""), self._otherwise)(scope, receive, send)


class Guard:
    def __init__(self, app: ASGIApp, access: Access, admission: Admission) -> None:
        self._app, self._access, self._admission = app, access, admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        fault = self._access.fault(scope)
        if not fault and self._admission.draining and scope["path"] != "/metrics":
            fault = Fault(503, "the server is stopping", code="stopping")
        await (fault_response(scope, fault) if fault else self._app)(scope, receive, send)


class Count:
    def __init__(self, app: ASGIApp, routes: Sequence[Route], metrics: Metrics) -> None:
        self._app, self._routes, self._metrics = app, routes, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = next((route.path_format for route in self._routes if route.path_regex.match(scope["path"])), "other")
        status, complete = 0, False

        async def watched_send(message: Message) -> None:
            nonlocal status, complete
            await send(message)
            status = message.get("status", status)
            complete = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            await self._app(scope, receive, watched_send)
        finally:
            self._metrics.requests.labels(route, status if complete else _CLIENT_LEFT).inc()
