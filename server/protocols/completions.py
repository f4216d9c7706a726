"""OpenAI's Completions."""

import codecs
from typing import Any

from pydantic import Field

from lanewise.core.errors import RequestError
from lanewise.core.messages.request import MAX_TOP_LOGPROBS
from lanewise.core.text.chat import Prompt
from lanewise.core.text.replies.parts import Content
from lanewise.server.exchange import Done, Json, Text, Token
from lanewise.server.protocols.openai import CommonFields, OpenAIExchange


class CompletionFields(CommonFields):
    prompt: str | list[Any]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)


class Completion(OpenAIExchange):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: Json, model: str) -> None:
        fields = CompletionFields.read_body(body)
        self._begin(fields, model)
        self.job = fields.job(_one_prompt(fields.prompt), fields.logprobs)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0

    def _whole_choice(self, text: Text, done: Done) -> Json:
        return self._chunk_choice(text)

    def _chunk_choice(self, event: Text | Done) -> Json:
        text = event if isinstance(event, Text) else Text(())
        logprobs = {
            "tokens": [token.spelling for token in text.tokens],
            "token_logprobs": [token.logprob for token in text.tokens],
            "top_logprobs": [{t.spelling: t.logprob for t in (*token.alternatives, token)} for token in text.tokens],
            "text_offset": [self._next_offset(token) for token in text.tokens],
        }
        content = "".join(part.text for part in text.parts if isinstance(part, Content))
        return {"text": content, "logprobs": logprobs if text.tokens else None}

    def _next_offset(self, token: Token) -> int:
        offset = self._characters
        self._characters += len(self._decoder.decode(token.piece))
        return offset


def _one_prompt(prompt: str | list[Any]) -> Prompt:
    """Some clients send even a single prompt as a batch."""
    if isinstance(prompt, str) or not prompt or not isinstance(first := prompt[0], str | list):
        return prompt
    if len(prompt) > 1:
        message = "prompt must be one text or one list of token ids; send a batch as concurrent requests"
        raise RequestError("prompt", message, "unsupported_parameter")
    return first
