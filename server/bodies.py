"""JSON on its way in and out."""

import json
from collections.abc import Mapping

from starlette.responses import Response

from lanewise.core.errors import RequestError
from lanewise.server.exchange import Json


def parse_json(body: bytes) -> Json:
    try:
        value = json.loads(body)
    except ValueError as error:
        raise RequestError("body", f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise RequestError("body", "the body is nested too deeply") from None
    if not isinstance(value, dict):
        raise RequestError("body", "the body must be a JSON object")
    return value


def to_json(value: Json) -> str:
    """ASCII only: some clients split events at U+2028, and an error may quote half a surrogate pair."""
    return json.dumps(value, separators=(",", ":"))


def json_response(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")
