"""What OpenAI's two completion protocols share."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from lanewise.core.messages.request import MAX_TOP_LOGPROBS
from lanewise.server.bodies import to_json
from lanewise.server.exchange import Done, Echo, Event, Exchange, Fault, Job, Json, Start, Text
from lanewise.server.protocols.controls import ChoiceFields
from lanewise.server.protocols.errors import openai_error
from lanewise.server.protocols.fields import Fields


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's: the usage so far in each chunk, if there is to be any


class UsageOptions(Fields):
    include: bool = False  # OpenRouter's spelling


class CommonFields(ChoiceFields):
    stream_options: StreamOptions = StreamOptions()
    usage: UsageOptions = UsageOptions()
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)  # this and the next two are vLLM's
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def completed(self, job: Job) -> Job:
        """The job with what these fields add to its answer."""
        counts = [count for count in (job.prompt_logprobs, self.prompt_logprobs) if count is not None]
        return replace(
            job,
            echoes=job.echoes or bool(counts) or self.return_token_ids,
            prompt_logprobs=max(counts, default=None),
            token_ids=self.return_token_ids,
            spell_ids=self.return_tokens_as_token_ids,
        )


class ChoiceWriter(ABC):
    """Writes what a protocol has in one choice."""

    @abstractmethod
    def whole(self, echo: Echo | None, text: Text, done: Done) -> Json: ...

    @abstractmethod
    def chunk(self, event: Echo | Text | Done) -> Json | None:
        """None, if the event has nothing for the client."""

    def finish_reason(self, done: Done) -> str:
        return done.finish.reason


class OpenAIExchange(Exchange):
    """The envelope: a protocol says only what goes in a choice. Choices are numbered by prompt, and then by `n`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_in_choice: ClassVar[bool]  # where vLLM has a prompt's ids and logprobs; if not, they are beside the choices

    def _begin(self, fields: CommonFields, job: Job, model: str) -> None:
        self.job, self._prompt_logprobs = fields.completed(job), fields.prompt_logprobs
        self._include_usage = fields.stream_options.include_usage or fields.usage.include
        self._running_usage = self._include_usage and fields.stream_options.continuous_usage_stats
        self._prompt_tokens: dict[int, int] = {}  # by choice
        self._writers: dict[int, ChoiceWriter] = {}
        self._ended: list[Done] = []
        self._identity = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    @abstractmethod
    def _writer(self, index: int) -> ChoiceWriter: ...

    def whole(self, events: Sequence[Event]) -> Json:
        echoes = {event.index: event for event in events if isinstance(event, Echo)}
        ended = sorted((event for event in events if isinstance(event, Done)), key=lambda done: done.index)
        texts: dict[int, list[Text]] = defaultdict(list)
        for event in events:
            if isinstance(event, Text):
                texts[event.index].append(event)
        return {
            **self._identity,
            "object": self.whole_object,
            "choices": [self._whole_choice(echoes.get(done.index), texts[done.index], done) for done in ended],
            "usage": self._usage(ended),
            **(self._prompt_fields(echoes[0]) if echoes and not self.prompt_in_choice else {}),
            "lanewise": ended[0].report,
        }

    def frames(self, event: Event) -> Iterator[str]:
        index = event.index
        if isinstance(event, Start):
            self._prompt_tokens[index], self._writers[index] = event.prompt_tokens, self._writer(index)
            return
        if not (choice := self._writers[index].chunk(event)):
            return
        reply_tokens = 0 if isinstance(event, Echo) else event.reply_tokens
        fields = {"usage": _counts(self._prompt_tokens[index], reply_tokens)} if self._running_usage else {}
        if isinstance(event, Echo):
            (choice if self.prompt_in_choice else fields).update(self._prompt_fields(event))
        elif isinstance(event, Text):
            choice |= self._token_ids(event)
        if not isinstance(event, Done):
            yield self._choice_chunk(index, choice, None, **fields)
            return
        self._ended.append(event)
        yield self._choice_chunk(
            index, choice, self._writers[index].finish_reason(event), lanewise=event.report, **fields
        )
        if len(self._ended) == self.job.replies:
            if self._include_usage:
                yield self._chunk(choices=[], usage=self._usage(self._ended))
            yield "data: [DONE]\n\n"

    def fault_frame(self, fault: Fault) -> str:
        return f"data: {to_json(openai_error(fault))}\n\n"

    def _whole_choice(self, echo: Echo | None, texts: Sequence[Text], done: Done) -> Json:
        text = Text([part for t in texts for part in t.parts], [token for t in texts for token in t.tokens])
        writer = self._writer(done.index)
        return {
            "index": done.index,
            **writer.whole(echo, text, done),
            "finish_reason": writer.finish_reason(done),
            **self._token_ids(text),
            **(self._prompt_fields(echo) if echo and self.prompt_in_choice else {}),
            **({"lanewise": done.report} if self.job.replies > 1 else {}),
        }

    def _token_ids(self, text: Text) -> Json:
        return {"token_ids": [token.id for token in text.tokens]} if self.job.token_ids else {}

    def _prompt_fields(self, echo: Echo) -> Json:
        fields: Json = {"prompt_token_ids": echo.ids} if self.job.token_ids else {}
        if self._prompt_logprobs is not None:
            fields["prompt_logprobs"] = [None, *_ranked(echo, self._prompt_logprobs)]
        return fields

    def _usage(self, ended: Sequence[Done]) -> Json:
        """A prompt counts once, as its first choice read it."""
        firsts = [done for done in ended if done.index % self.job.choices == 0]
        return {
            **_counts(sum(done.prompt_tokens for done in firsts), sum(done.reply_tokens for done in ended)),
            "prompt_tokens_details": {"cached_tokens": sum(done.finish.cached_tokens for done in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(done.finish.reasoning_tokens for done in ended)},
        }

    def _choice_chunk(self, index: int, choice: Json, finish_reason: str | None = None, **fields: Any) -> str:
        return self._chunk(choices=[{"index": index, **choice, "finish_reason": finish_reason}], **fields)

    def _chunk(self, **fields: Any) -> str:
        usage = {"usage": None} if self._include_usage else {}
        return f"data: {to_json({**self._identity, 'object': self.chunk_object, **usage, **fields})}\n\n"


def _counts(prompt: int, reply: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}


def _ranked(echo: Echo, alternatives: int) -> Iterator[Json]:
    """vLLM's form of each scored token: by their ids, the token itself and then the likeliest."""
    for token, score in zip(echo.scored(alternatives), echo.scores, strict=True):
        ranked = [(score.rank, token), *enumerate(token.alternatives, 1)]
        yield {str(t.id): {"logprob": t.logprob, "rank": rank, "decoded_token": t.spelling} for rank, t in ranked}
