"""Which protocol answers at which path. All of them take a POST with a JSON object."""

from collections.abc import Callable

from lanewise.core.client.engine_client import EngineClient
from lanewise.server.exchange import Exchange, Fault, Json
from lanewise.server.protocols.chat_completions import ChatCompletion
from lanewise.server.protocols.completions import Completion
from lanewise.server.protocols.errors import anthropic_error, openai_error
from lanewise.server.protocols.infill import Infilling
from lanewise.server.protocols.messages import Messages, count_tokens
from lanewise.server.protocols.responses import Responses
from lanewise.server.protocols.tokens import detokenize, tokenize

# Takes a body and its owner. It needs no model work, but may tokenise, and raises a `RequestError`.
Query = Callable[[EngineClient, Json, str], Json]

EXCHANGES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/infill": Infilling,
}
QUERIES: dict[str, Query] = {
    "/v1/messages/count_tokens": count_tokens,
    "/tokenize": tokenize,
    "/detokenize": detokenize,
}


def fault_body(path: str, fault: Fault) -> Json:
    """The body that goes with an error status, whether or not anything answers at this path."""
    return anthropic_error(fault) if is_anthropics(path) else openai_error(fault)


def is_anthropics(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")
