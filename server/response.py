"""An answer in JSON. It stands apart from `bodies`, which `Engine` uses without any web library."""

from collections.abc import Mapping

from starlette.responses import Response

from lanewise.server.bodies import to_json
from lanewise.server.exchange import Json


def json_response(value: Json | list[Json], status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")
