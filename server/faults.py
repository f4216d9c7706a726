"""From whatever went wrong to the answer that says so."""

import logging
import traceback

from starlette.responses import Response

from lanewise.core.errors import GenerationError, RequestError
from lanewise.core.lanes.host import Host
from lanewise.server.bodies import json_response
from lanewise.server.exchange import Fault
from lanewise.server.protocols.table import fault_body

logger = logging.getLogger(__name__)

_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="Lanewise", charset="UTF-8"'},  # which makes a browser ask for the key
    429: {"Retry-After": "2"},
}


class Refusal(Exception):
    """The server will not take a request, whatever its fields say."""

    def __init__(self, status: int, message: str, code: str) -> None:
        super().__init__(message)
        self.fault = Fault(status, message, code=code)


def fault_of(error: Exception, host: Host) -> Fault:
    match error:
        case Refusal():
            return error.fault
        case RequestError():
            return Fault(400, error.message, error.field, error.code)
        case GenerationError():
            return Fault(503 if host.outage else 500, str(error))
    kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s", kind, extra={"frames": frames})  # its message might quote a prompt
    return Fault(500, f"the server failed with {kind}; its log says where")


def fault_response(path: str, fault: Fault) -> Response:
    return json_response(fault_body(path, fault), fault.status, _HEADERS.get(fault.status))
