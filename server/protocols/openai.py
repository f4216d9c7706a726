"""What OpenAI's two completion protocols share."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from pydantic import Field

from lanewise.server.bodies import to_json
from lanewise.server.exchange import Done, Event, Exchange, Fault, Json, Text
from lanewise.server.protocols.controls import OTHER_SERVERS, ControlFields
from lanewise.server.protocols.errors import openai_error
from lanewise.server.protocols.fields import Fields, Harmless, refuse_unsupported

_UNSUPPORTED: Harmless = {**OTHER_SERVERS, "echo": (False,), "suffix": ("",)}


class StreamOptions(Fields):
    include_usage: bool = False


class CommonFields(ControlFields):
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class OpenAIExchange(Exchange):
    """The envelope: a protocol says only what goes in its one choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def _begin(self, body: Json, fields: CommonFields, model: str) -> None:
        refuse_unsupported(body, _UNSUPPORTED)
        self._include_usage = fields.stream_options.include_usage
        self._identity = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    @abstractmethod
    def _whole_choice(self, text: Text, done: Done) -> Json: ...

    @abstractmethod
    def _chunk_choice(self, event: Text | Done) -> Json | None:
        """None, if the event has nothing for the client."""

    def _finish_reason(self, done: Done) -> str:
        return done.finish.reason

    def whole(self, events: Sequence[Event]) -> Json:
        texts, done = [event for event in events if isinstance(event, Text)], events[-1]
        assert isinstance(done, Done)
        text = Text([part for t in texts for part in t.parts], [token for t in texts for token in t.tokens])
        return {
            **self._identity,
            "object": self.whole_object,
            "choices": [{"index": 0, **self._whole_choice(text, done), "finish_reason": self._finish_reason(done)}],
            "usage": _usage(done),
            "lanewise": done.report,
        }

    def frames(self, event: Event) -> Iterator[str]:
        if not isinstance(event, Text | Done) or not (choice := self._chunk_choice(event)):
            return
        if isinstance(event, Text):
            yield self._choice_chunk(choice)
            return
        yield self._choice_chunk(choice, self._finish_reason(event), lanewise=event.report)
        if self._include_usage:
            yield self._chunk(choices=[], usage=_usage(event))
        yield "data: [DONE]\n\n"

    def fault_frame(self, fault: Fault) -> str:
        return f"data: {to_json(openai_error(fault))}\n\n"

    def _choice_chunk(self, choice: Json, finish_reason: str | None = None, **fields: Any) -> str:
        return self._chunk(choices=[{"index": 0, **choice, "finish_reason": finish_reason}], **fields)

    def _chunk(self, **fields: Any) -> str:
        usage = {"usage": None} if self._include_usage else {}
        return f"data: {to_json({**self._identity, 'object': self.chunk_object, **usage, **fields})}\n\n"


def _usage(done: Done) -> Json:
    return {
        "prompt_tokens": done.prompt_tokens,
        "completion_tokens": done.reply_tokens,
        "total_tokens": done.prompt_tokens + done.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": done.finish.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": done.finish.reasoning_tokens},
    }
