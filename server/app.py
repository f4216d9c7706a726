"""The routes."""

import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route

from lanewise.core.lanes.host import Host
from lanewise.server.bodies import json_response
from lanewise.server.endpoint import Endpoint, QueryEndpoint
from lanewise.server.exchange import Fault
from lanewise.server.protocols.table import EXCHANGES, QUERIES, fault_body


def create_app(host: Host) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.routes.extend(Route(path, Endpoint(host, protocol), methods=["POST"]) for path, protocol in EXCHANGES.items())
    app.routes.extend(Route(path, QueryEndpoint(host, query), methods=["POST"]) for path, query in QUERIES.items())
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
        if host.failure:
            raise HTTPException(503, host.failure)
        return json_response({"status": "ok"})

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        fault = Fault(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
        return json_response(fault_body(request.url.path, fault), fault.status, error.headers)

    return app
