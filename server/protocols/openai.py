"""What OpenAI's two completion protocols share."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from lanewise.server.bodies import to_json
from lanewise.server.exchange import Done, Event, Exchange, Fault, Json, Start, Text
from lanewise.server.protocols.controls import ControlFields
from lanewise.server.protocols.errors import openai_error
from lanewise.server.protocols.fields import Fields


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's: the usage so far in each chunk, if there is to be any


class UsageOptions(Fields):
    include: bool = False  # OpenRouter's spelling


class CommonFields(ControlFields):
    stream_options: StreamOptions = StreamOptions()
    usage: UsageOptions = UsageOptions()


class OpenAIExchange(Exchange):
    """The envelope: a protocol says only what goes in its one choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def _begin(self, fields: CommonFields, model: str) -> None:
        self._include_usage = fields.stream_options.include_usage or fields.usage.include
        self._running_usage = self._include_usage and fields.stream_options.continuous_usage_stats
        self._prompt_tokens = 0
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
        if isinstance(event, Start):
            self._prompt_tokens = event.prompt_tokens
            return
        if not (choice := self._chunk_choice(event)):
            return
        usage = {"usage": _counts(self._prompt_tokens, event.reply_tokens)} if self._running_usage else {}
        if isinstance(event, Text):
            yield self._choice_chunk(choice, None, **usage)
            return
        yield self._choice_chunk(choice, self._finish_reason(event), lanewise=event.report, **usage)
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


def _counts(prompt: int, reply: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}


def _usage(done: Done) -> Json:
    return {
        **_counts(done.prompt_tokens, done.reply_tokens),
        "prompt_tokens_details": {"cached_tokens": done.finish.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": done.finish.reasoning_tokens},
    }
