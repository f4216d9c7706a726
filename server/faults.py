"""From whatever went wrong to the answer and the line of the log that say so."""

import logging
import re
import traceback
from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Scope

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.errors import GenerationError, RequestError
from lanewise.server.exchange import Fault
from lanewise.server.page import is_visit, page_file
from lanewise.server.protocols.table import fault_body
from lanewise.server.response import json_response

logger = logging.getLogger(__name__)

_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="Lanewise", charset="UTF-8"'},  # which makes a browser ask for the key
    429: {"Retry-After": "2"},
}
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|[^\\])*?(?:\1|\\?$)""", re.DOTALL)  # a repr, which may have been cut
_LOGGED_CHARACTERS = 500


class Refusal(Exception):
    """The server will not take a request, whatever its fields say."""

    def __init__(self, status: int, message: str, code: str) -> None:
        super().__init__(message)
        self.fault = Fault(status, message, code=code)


def fault_of(error: Exception, engine: EngineClient) -> Fault:
    match error:
        case Refusal():
            return error.fault
        case RequestError():
            return Fault(400, error.message, error.field, error.code)
        case GenerationError():
            return Fault(503 if engine.outage else 500, str(error))
    kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s", kind, extra={"frames": frames})  # its message might quote a prompt
    return Fault(500, f"the server failed with {kind}; its log says where")


def log_fault(scope: Scope, fault: Fault) -> None:
    """One line. Values that a message quotes from a body are left out, since they may be part of a prompt."""
    message = fault.message[:_LOGGED_CHARACTERS]
    request = f"{scope['method']} {scope['path']:.100}" if scope else "a connection"
    cause = _QUOTED.sub("'...'", message) if fault.field else message.removeprefix(f"{request}: ")
    logger.warning("Refused %s with %d: %s", request, fault.status, cause)


def fault_response(scope: Scope, fault: Fault, headers: Mapping[str, str] | None = None) -> Response:
    """Log a fault, and make its answer. The scope is empty if no request has been read."""
    log_fault(scope, fault)
    if fault.status == 401 and is_visit(scope):
        response = page_file("locked.html", fault.status)
        response.headers.update(_HEADERS[fault.status])
        return response
    return json_response(fault_body(scope.get("path", ""), fault), fault.status, headers or _HEADERS.get(fault.status))
