"""The routes, and what stands before them."""

import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.messages.stats import Stats
from lanewise.server.access import Access
from lanewise.server.admission import Admission
from lanewise.server.description import describe
from lanewise.server.endpoint import QueryEndpoint, ReplyEndpoint, Service
from lanewise.server.exchange import Fault
from lanewise.server.faults import fault_response
from lanewise.server.ledger import Ledger
from lanewise.server.limits import Limits
from lanewise.server.metrics import Metrics
from lanewise.server.middleware import Cors, Count, Guard, SingleSlashes, single_slashes
from lanewise.server.page import lanes_report, page_file
from lanewise.server.protocols.table import EXCHANGES, QUERIES
from lanewise.server.response import json_response


def create_app(engine: EngineClient, access: Access, limits: Limits, admission: Admission) -> ASGIApp:
    metrics = Metrics(engine, admission)
    routes = _routes(Service(engine, limits, admission, metrics, access, Ledger(access.shared)))
    # CORS lies outside the guard, since a preflight has no key and a page should be able to read a refusal.
    app = Cors(Guard(routes, access, admission), access.origins)
    return SingleSlashes(Count(app, [route for route in routes.routes if isinstance(route, Route)], metrics))


def _routes(service: Service) -> FastAPI:
    app, engine = FastAPI(openapi_url=None), service.engine
    for path, protocol in EXCHANGES.items():
        app.routes.append(Route(path, ReplyEndpoint(service, protocol), methods=["POST"]))
    for path, query in QUERIES.items():
        app.routes.append(Route(path, QueryEndpoint(service, query), methods=["POST"]))
    name = engine.summary.name
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "lanewise"}
    model["modalities"] = {"vision": engine.summary.images is not None}

    def visible_stats(request: Request) -> Stats:
        return service.ledger.visible(engine.stats, service.access.owner(request.headers))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{wanted:path}")
    async def get_model(wanted: str) -> Response:
        if wanted != single_slashes(name).removeprefix("/"):
            raise HTTPException(404, f"this server's model is {name}")
        return json_response(model)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if outage := engine.outage:
            raise HTTPException(503, outage)
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        return service.metrics.response(visible_stats(request).totals)

    @app.get("/openapi.json")
    async def description() -> Response:
        return await service.query_workers.run(lambda: json_response(describe()))

    @app.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return page_file("index.html")

    @app.get("/static/{file:path}")
    async def static(file: str) -> Response:
        return page_file(file)

    @app.get("/lanes")
    async def lanes(request: Request) -> Response:
        return json_response(lanes_report(engine, visible_stats(request)), headers={"Cache-Control": "no-store"})

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        fault = Fault(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}")
        return fault_response(request.scope, fault, error.headers)

    return app
