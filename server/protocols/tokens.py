"""From text or a chat to token ids, and back. Bodies and answers have the fields of both vLLM and llama.cpp."""

from typing import ClassVar

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.errors import RequestError
from lanewise.core.messages.controls import namespace_of
from lanewise.server.exchange import Json
from lanewise.server.protocols.chat_request import ChatFields, read_chat
from lanewise.server.protocols.fields import Fields, Harmless, Many, agreed, refuse_unsupported

_UNSUPPORTED: Harmless = {
    "parse_special": (True,),
    "with_pieces": (False,),
    "return_token_strs": (False,),
}


class TokenizeFields(Fields):
    prompt: str | None = None
    content: str | None = None
    add_special_tokens: bool | None = None
    add_special: bool | None = None


class DetokenizeFields(Fields):
    refused: ClassVar[Harmless] = {"skip_special_tokens": (False,)}

    tokens: Many[int]


def tokenize(engine: EngineClient, body: Json, owner: str) -> Json:
    """The very ids that a request with this prompt, or with these messages and tools, gives the model."""
    refuse_unsupported(body, _UNSUPPORTED)
    fields = TokenizeFields.read(body)
    _, special_tokens = agreed({"add_special_tokens": fields.add_special_tokens, "add_special": fields.add_special})
    if body.get("messages") is None:
        tokens = engine.encode(_text(fields), special_tokens)
    else:
        chat = ChatFields.read_body(body)
        tokens = engine.encode(read_chat(chat), special_tokens, namespace_of(owner, chat.salt))
    return {"tokens": tokens, "count": len(tokens), "max_model_len": engine.summary.context}


def detokenize(engine: EngineClient, body: Json, owner: str) -> Json:
    tokens = DetokenizeFields.read_body(body).tokens
    if engine.tokenizer is None:
        raise RequestError("tokens", "this model has no tokenizer, so its tokens have no text")
    for token in tokens:
        if not 0 <= token < engine.summary.vocab:
            raise RequestError("tokens", f"tokens must be ids from 0 to {engine.summary.vocab - 1}, not {token!r:.40}")
    text = engine.tokenizer.decode(tokens)
    return {"prompt": text, "content": text}


def _text(fields: TokenizeFields) -> str:
    if (text := agreed({"prompt": fields.prompt, "content": fields.content})[1]) is None:
        raise RequestError("prompt", "give the text to tokenise as prompt, or a chat as messages")
    return text
