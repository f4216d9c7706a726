"""What OpenAI's two completion protocols share."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, cast

from pydantic import Field

from lanewise.core.errors import RequestError
from lanewise.core.lanes.controls import Controls
from lanewise.server.bodies import to_json
from lanewise.server.exchange import Done, Event, Exchange, Fault, Json, Start, Text
from lanewise.server.protocols.errors import openai_error
from lanewise.server.protocols.fields import Fields, refuse_unsupported

# OpenAI's controls, and those that other servers have added, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "grammar": ("",),
    "json_schema": (),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
}


class StreamOptions(Fields):
    include_usage: bool = False


class CommonFields(Fields):
    """Ranges are left to the core, which checks them for every kind of caller."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    ignore_eos: bool = False
    draft: bool = True
    cache: bool = True
    seed: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, float] = Field(default_factory=dict)

    def controls(self) -> Controls:
        controls = cast(Controls, {name: getattr(self, name) for name in Controls.__annotations__})
        controls["max_tokens"] = self.max_completion_tokens or self.max_tokens
        try:
            controls["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise RequestError("logit_bias", "the keys of logit_bias must be token ids") from None
        return controls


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
    def _whole_choice(self, text: Text) -> Json: ...

    @abstractmethod
    def _chunk_choice(self, text: Text) -> Json: ...

    def whole(self, events: Sequence[Event]) -> Json:
        texts, done = [event for event in events if isinstance(event, Text)], events[-1]
        assert isinstance(done, Done)
        text = Text("".join(part.text for part in texts), [token for part in texts for token in part.tokens])
        return {
            **self._identity,
            "object": self.whole_object,
            "choices": [{"index": 0, **self._whole_choice(text), "finish_reason": done.finish.reason}],
            "usage": _usage(done),
            "lanewise": _lanewise(done),
        }

    def frames(self, event: Event) -> Iterator[str]:
        if isinstance(event, Start):
            return
        if isinstance(event, Text):
            yield self._choice_chunk(self._chunk_choice(event))
            return
        yield self._choice_chunk(self._chunk_choice(Text("")), event.finish.reason, lanewise=_lanewise(event))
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
    }


def _lanewise(done: Done) -> Json:
    finish = done.finish
    return {"seed": done.seed, "rounds": finish.rounds, "drafted": finish.drafted, "accepted": finish.accepted}
