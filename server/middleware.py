"""What every request passes on its way to a route. Plain ASGI, which adds no task or copy to a stream."""

from collections.abc import Sequence

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lanewise.server.access import Access
from lanewise.server.admission import Admission
from lanewise.server.exchange import Fault
from lanewise.server.faults import fault_response
from lanewise.server.metrics import Metrics

_CLIENT_LEFT = 499  # as nginx logs it


class Guard:
    def __init__(self, app: ASGIApp, access: Access, admission: Admission) -> None:
        self._app, self._access, self._admission = app, access, admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        fault = self._access.fault(scope)
        if not fault and self._admission.draining and scope["path"] != "/metrics":
            fault = Fault(503, "the server is stopping", code="stopping")
        await (fault_response(scope["path"], fault) if fault else self._app)(scope, receive, send)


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
