"""The routes, and what stands before them."""

import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp

from lanewise.core.lanes.host import Host
from lanewise.server.access import Access
from lanewise.server.admission import Admission
from lanewise.server.bodies import json_response
from lanewise.server.description import describe
from lanewise.server.endpoint import QueryEndpoint, ReplyEndpoint, Service
from lanewise.server.exchange import Fault
from lanewise.server.limits import Limits
from lanewise.server.metrics import Metrics
from lanewise.server.middleware import Count, Guard
from lanewise.server.page import lanes_report, page_file
from lanewise.server.protocols.table import EXCHANGES, QUERIES, fault_body


def create_app(host: Host, access: Access, limits: Limits, admission: Admission) -> ASGIApp:
    metrics = Metrics(host, admission)
    routes = _routes(Service(host, limits, admission, metrics))
    app: ASGIApp = Guard(routes, access, admission)
    if access.origins:  # outside the guard, since a preflight has no key and a page should be able to read a refusal
        app = CORSMiddleware(app, access.origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])
    return Count(app, [route for route in routes.routes if isinstance(route, Route)], metrics)


def _routes(service: Service) -> FastAPI:
    app, host = FastAPI(openapi_url=None), service.host
    for path, protocol in EXCHANGES.items():
        app.routes.append(Route(path, ReplyEndpoint(service, protocol), methods=["POST"]))
    for path, query in QUERIES.items():
        app.routes.append(Route(path, QueryEndpoint(service, query), methods=["POST"]))
    name = host.summary.name
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "lanewise"}

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{wanted:path}")
    async def get_model(wanted: str) -> Response:
        if wanted != name:
            raise HTTPException(404, f"this server's model is {name}")
        return json_response(model)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if outage := host.outage:
            raise HTTPException(503, outage)
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return service.metrics.response()

    @app.get("/openapi.json")
    async def description() -> Response:
        return await service.query_workers.run(lambda: json_response(describe()))

    @app.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return page_file("index.html")

    @app.get("/static/{file}")
    async def static(file: str) -> Response:
        return page_file(file)

    @app.get("/lanes")
    async def lanes() -> Response:
        return json_response(lanes_report(host), headers={"Cache-Control": "no-store"})

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        fault = Fault(error.status_code, f"{request.method} {path}: {error.detail}")
        return json_response(fault_body(path, fault), fault.status, error.headers)

    return app
