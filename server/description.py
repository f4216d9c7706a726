"""The OpenAPI description. Its requests come from the very classes that read them."""

from collections.abc import Sequence

from pydantic.json_schema import models_json_schema

from lanewise.core.version import version_of
from lanewise.server.exchange import Json
from lanewise.server.protocols import answers
from lanewise.server.protocols.chat_request import ChatFields
from lanewise.server.protocols.completions import CompletionFields
from lanewise.server.protocols.fields import Fields
from lanewise.server.protocols.infill import InfillFields
from lanewise.server.protocols.messages_request import MessagesFields
from lanewise.server.protocols.responses_request import ResponsesFields
from lanewise.server.protocols.table import EXCHANGES, is_anthropics
from lanewise.server.protocols.tokens import DetokenizeFields, TokenizeFields

_POSTS: dict[str, tuple[str, Sequence[type[Fields]], Json]] = {
    "/v1/chat/completions": ("OpenAI's Chat Completions", [ChatFields], answers.CHAT_COMPLETION),
    "/v1/completions": ("OpenAI's Completions", [CompletionFields], answers.COMPLETION),
    "/v1/responses": ("OpenAI's Responses, with nothing stored", [ResponsesFields], answers.RESPONSE),
    "/v1/messages": ("Anthropic's Messages", [MessagesFields], answers.MESSAGE),
    "/v1/messages/count_tokens": ("Count a Messages body's tokens", [MessagesFields], answers.TOKEN_COUNT),
    "/infill": ("llama.cpp's completion between a prefix and a suffix", [InfillFields], answers.INFILL),
    "/tokenize": ("The token ids of a text or a chat", [TokenizeFields, ChatFields], answers.TOKENS),
    "/detokenize": ("The text of token ids", [DetokenizeFields], answers.DECODED),
}
_GETS: dict[str, tuple[str, str, Json]] = {
    "/v1/models": ("List the one model", "application/json", answers.MODELS),
    "/v1/models/{wanted}": ("The model, by its name", "application/json", answers.MODEL),
    "/health": ("Whether requests are served", "application/json", answers.HEALTH),
    "/metrics": ("Metrics for Prometheus", "text/plain", {"type": "string"}),
    "/openapi.json": ("This description", "application/json", {"type": "object"}),
}
_KEYS = {"bearer": {"type": "http", "scheme": "bearer"}, "key": {"type": "apiKey", "in": "header", "name": "x-api-key"}}


def describe() -> Json:
    classes = dict.fromkeys(fields for _, bodies, _ in _POSTS.values() for fields in bodies)
    references, definitions = models_json_schema(
        [(fields, "validation") for fields in classes], ref_template="#/components/schemas/{model}"
    )
    paths: Json = {}
    for path, (summary, bodies, answer) in _POSTS.items():
        body = {"anyOf": [references[fields, "validation"] for fields in bodies]}
        events = _content("text/event-stream", {"type": "string"}) if path in EXCHANGES else {}
        operation = _operation(path, summary, _content("application/json", answer) | events)
        operation["requestBody"] = {"required": True, "content": _content("application/json", body)}
        paths[path] = {"post": operation}
    for path, (summary, media_type, answer) in _GETS.items():
        paths[path] = {"get": _operation(path, summary, _content(media_type, answer))}
    paths["/v1/models/{wanted}"]["parameters"] = [
        {"name": "wanted", "in": "path", "required": True, "schema": {"type": "string"}}
    ]
    about = (
        "A control that common clients and servers know is obeyed if it is listed here, and else refused by name. "
        "Other fields are ignored, and null means absent. A key is needed if the server was started with one."
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Lanewise", "version": version_of("lanewise"), "description": about},
        "security": [{}, *({name: []} for name in _KEYS)],
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": _KEYS},
    }


def _operation(path: str, summary: str, content: Json) -> Json:
    error = _content("application/json", answers.ANTHROPIC_ERROR if is_anthropics(path) else answers.OPENAI_ERROR)
    responses = {
        "200": {"description": "The answer", "content": content},
        "4XX": {"description": "The request is refused, for the cause that the message names", "content": error},
        "5XX": {"description": "The reply failed, or the server cannot serve", "content": error},
    }
    return {"summary": summary, "responses": responses}


def _content(media_type: str, schema: Json) -> Json:
    return {media_type: {"schema": schema}}
