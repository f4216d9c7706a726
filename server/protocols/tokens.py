"""From text or a chat to token ids, and back. Bodies and answers have the fields of both vLLM and llama.cpp."""

from lanewise.core.errors import RequestError
from lanewise.core.lanes.host import Host
from lanewise.core.text.chat import Prompt
from lanewise.server.exchange import Json
from lanewise.server.protocols.chat_request import ChatFields, read_chat
from lanewise.server.protocols.fields import Fields, Harmless, Many, refuse_unsupported

_UNSUPPORTED: Harmless = {
    "add_special": (True,),
    "add_special_tokens": (True,),
    "parse_special": (True,),
    "with_pieces": (False,),
    "return_token_strs": (False,),
}


class TokenizeFields(Fields):
    prompt: str | None = None
    content: str | None = None


class DetokenizeFields(Fields):
    tokens: Many[int]


def tokenize(host: Host, body: Json) -> Json:
    """The very ids that a request with this prompt, or with these messages and tools, gives the model."""
    refuse_unsupported(body, _UNSUPPORTED)
    tokens = host.encode(_prompt(body))
    return {"tokens": tokens, "count": len(tokens), "max_model_len": host.summary.context}


def detokenize(host: Host, body: Json) -> Json:
    tokens = DetokenizeFields.read(body).tokens
    if host.tokenizer is None:
        raise RequestError("tokens", "this model has no tokenizer, so its tokens have no text")
    for token in tokens:
        if not 0 <= token < host.summary.vocab:
            raise RequestError("tokens", f"tokens must be ids from 0 to {host.summary.vocab - 1}, not {token!r:.40}")
    text = host.tokenizer.decode(tokens)
    return {"prompt": text, "content": text}


def _prompt(body: Json) -> Prompt:
    if body.get("messages") is not None:
        return read_chat(body, ChatFields.read(body))
    fields = TokenizeFields.read(body)
    if (text := fields.content if fields.prompt is None else fields.prompt) is None:
        raise RequestError("prompt", "give the text to tokenise as prompt, or a chat as messages")
    return text
