"""llama.cpp's `/infill`, which editors ask for the text at the cursor."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from lanewise.core.client.infill import Infill
from lanewise.core.errors import RequestError
from lanewise.core.messages.request import InfillRules
from lanewise.core.text.replies.parts import Content
from lanewise.server.bodies import to_json
from lanewise.server.exchange import Done, Event, Exchange, Fault, Job, Json, Text
from lanewise.server.protocols.controls import ChoiceFields
from lanewise.server.protocols.errors import openai_error
from lanewise.server.protocols.fields import Fields, Many, unsupported

_SAMPLERS = ["top_k", "top_p", "infill"]
_TOP_K, _MOST_TOP_K, _TOP_P = 40, 100, 0.95  # of those samplers
_LEFT_OUT = {  # the controls that they have no place for, each with its neutral value
    "temperature": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": {},
    "min_tokens": 0,
    "ignore_eos": False,
}


class OtherFile(Fields):
    text: str
    filename: str = "file"


class InfillFields(ChoiceFields):
    input_prefix: str
    input_suffix: str
    input_extra: Many[OtherFile] = Field(default_factory=list)
    prompt: str = ""  # the rest of the prefix: the line up to the cursor
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: float = Field(0, ge=-1)
    samplers: Many[str] = Field(default_factory=list)
    response_fields: Many[str] = Field(default_factory=list, max_length=64)


class Infilling(Exchange):
    """Several choices come as a list of answers."""

    def __init__(self, body: Json, model: str) -> None:
        fields = InfillFields.read_body(body)
        if fields.samplers not in ([], _SAMPLERS):
            raise unsupported("samplers", f", except as {to_json(_SAMPLERS)}")
        rules = InfillRules(fields.n_indent, max(fields.t_max_predict_ms, 0) / 1e3, bool(fields.samplers))
        files = [(file.filename, file.text) for file in fields.input_extra]
        job = fields.job(Infill(fields.input_prefix + fields.prompt, fields.input_suffix, "input_suffix", files, rules))
        self.job = _for_samplers(job) if fields.samplers else job
        self._model, self._wanted = model, fields.response_fields

    def whole(self, events: Sequence[Event]) -> Json | list[Json]:
        contents: dict[int, list[str]] = defaultdict(list)
        for event in events:
            contents[event.index].append(_content(event))
        ended = sorted((event for event in events if isinstance(event, Done)), key=lambda done: done.index)
        answers = [self._answer(done, "".join(contents[done.index])) for done in ended]
        return answers if len(answers) > 1 else answers[0]

    def frames(self, event: Event) -> Iterator[str]:
        if isinstance(event, Done):
            yield _frame(self._answer(event, ""))
        elif content := _content(event):
            yield _frame({"index": event.index, "content": content, "stop": False})

    def fault_frame(self, fault: Fault) -> str:
        return _frame(openai_error(fault))

    def _answer(self, done: Done, content: str) -> Json:
        finish = done.finish
        answer = {
            "index": done.index,
            "content": content,
            "model": self._model,
            "stop": True,
            "stop_type": "limit" if finish.reason == "length" else "word" if finish.stop else "eos",
            "stopping_word": finish.stop or "",
            "truncated": False,
            "tokens_evaluated": done.prompt_tokens,
            "tokens_cached": finish.cached_tokens,
            "tokens_predicted": done.reply_tokens,
            "timings": _timing("prompt", done.prompt_tokens - finish.cached_tokens, done.prompt_seconds)
            | _timing("predicted", done.reply_tokens, done.reply_seconds),
            "lanewise": done.report,
        }
        found = {path: _at(answer, path) for path in self._wanted}
        return {path: value for path, value in found.items() if value is not None} if found else answer


def _for_samplers(job: Job) -> Job:
    """The job for those samplers alone. The core draws by them on the host, from so many candidates."""
    given = [
        job.names.get(name) or name for name, off in _LEFT_OUT.items() if job.controls.get(name) not in (None, off)
    ]
    if name := job.constraint.field if job.constraint else next(iter(given), None):
        raise RequestError(name, f"{name} cannot be combined with samplers, which leaves it out")
    top_k, top_p = job.controls["top_k"], job.controls["top_p"]
    if top_k is not None and not 1 <= top_k <= _MOST_TOP_K:
        raise RequestError("top_k", f"top_k must be from 1 to {_MOST_TOP_K} for the infill sampler, not {top_k}")
    return replace(job, controls=job.controls | {"top_k": top_k or _TOP_K, "top_p": _TOP_P if top_p is None else top_p})


def _content(event: Event) -> str:
    return "".join(part.text for part in event.parts if isinstance(part, Content)) if isinstance(event, Text) else ""


def _timing(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1e3 * seconds,
        f"{name}_per_token_ms": 1e3 * seconds / max(tokens, 1),
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }


def _at(value: Any, path: str) -> Any:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _frame(value: Json) -> str:
    return f"data: {to_json(value)}\n\n"
