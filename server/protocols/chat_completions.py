"""OpenAI's Chat Completions."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from lanewise.core.errors import RequestError
from lanewise.core.text.prompt import Chat
from lanewise.server.exchange import Job, Json, Text, Token
from lanewise.server.protocols.fields import refuse_unsupported
from lanewise.server.protocols.openai import CommonFields, OpenAIExchange

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
}


class ChatFields(CommonFields):
    messages: list[Any]
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: int = 0


class ChatCompletion(OpenAIExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: Json, model: str) -> None:
        fields = ChatFields.read(body)
        self._begin(body, fields, model)
        refuse_unsupported(body, _UNSUPPORTED)
        for tools, choice in (("tools", "tool_choice"), ("functions", "function_call")):
            if body.get(tools) and body.get(choice) != "none":
                raise RequestError(
                    tools, f'{tools} are not supported, unless {choice} is "none"', "unsupported_parameter"
                )
        if fields.top_logprobs and not fields.logprobs:
            raise RequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        chat = Chat(fields.messages, fields.chat_template_kwargs)
        self.job = Job(chat, fields.controls(), fields.stream, fields.top_logprobs if fields.logprobs else None)

    def opening(self) -> Iterator[str]:
        yield self._choice_chunk({"delta": {"role": "assistant", "content": ""}, "logprobs": None})

    def _whole_choice(self, text: Text) -> Json:
        return {"message": {"role": "assistant", "content": text.text, "refusal": None}, "logprobs": _logprobs(text)}

    def _chunk_choice(self, text: Text) -> Json:
        return {"delta": {"content": text.text} if text.text else {}, "logprobs": _logprobs(text)}


def _logprobs(text: Text) -> Json | None:
    content = [{**_token(t), "top_logprobs": [_token(other) for other in t.alternatives]} for t in text.tokens]
    return {"content": content, "refusal": None} if content else None


def _token(token: Token) -> Json:
    return {"token": token.spelling, "logprob": token.logprob, "bytes": list(token.piece) or None}
