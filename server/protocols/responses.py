"""OpenAI's Responses."""

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from lanewise.server.bodies import to_json
from lanewise.server.exchange import Done, Event, Exchange, Fault, Json, Token
from lanewise.server.protocols.blocks import Block, Blocks, Step
from lanewise.server.protocols.responses_request import ResponsesFields, read_job, read_toolset
from lanewise.server.protocols.responses_tools import custom_input

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "tool_choice",
    "top_p",
)


class Responses(Exchange):
    def __init__(self, body: Json, model: str) -> None:
        fields = ResponsesFields.read_body(body)
        self._toolset = read_toolset(fields)
        self.job = read_job(fields, self._toolset)
        self._summarise = (fields.reasoning.summary or fields.reasoning.generate_summary) not in (None, "none")
        self._blocks = Blocks(reasoning=fields.shows_reasoning)
        self._output: list[Json] = []  # the items that are closed
        self._sequence = itertools.count()
        self._tokens_sent = 0  # of the open block
        self._identity = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "tools": self._toolset.declared,
            **{name: getattr(fields, name) for name in _ECHOED},
        }

    def whole(self, events: Sequence[Event]) -> Json:
        done = events[-1]
        assert isinstance(done, Done)
        self._blocks.take(events)
        self._output = [self._item(block, closed=True) for block in self._blocks.all]
        return self._final(done)

    def opening(self) -> Iterator[str]:
        yield self._frame("created", response=self._response("in_progress"))
        yield self.keep_alive()

    def frames(self, event: Event) -> Iterator[str]:
        for step, block in self._blocks.steps(event):
            if step is Step.GROW:
                yield from self._grow(block)
            else:
                yield from self._open(block) if step is Step.OPEN else self._close(block)
        if isinstance(event, Done):
            response = self._final(event)
            yield self._frame(response["status"], response=response)

    def keep_alive(self) -> str:
        """Codex counts events, and not comments."""
        return self._frame("in_progress", response=self._response("in_progress"))

    def fault_frame(self, fault: Fault) -> str:
        error = {"code": fault.code or "server_error", "message": fault.message}
        return self._frame("failed", response=self._response("failed", error=error))

    def refusal_stream(self, fault: Fault) -> str | None:
        """Codex compacts its history on this failure, but only displays a 400."""
        if self.job.stream and fault.code == "context_length_exceeded":
            return "".join(self.opening()) + self.fault_frame(fault)
        return None

    def _open(self, block: Block) -> Iterator[str]:
        self._tokens_sent = 0
        yield self._frame("output_item.added", output_index=block.index, item=self._item(block, closed=False))
        if block.kind != "call":
            yield self._item_frame("content_part.added", block, content_index=0, part=_part(block))

    def _grow(self, block: Block) -> Iterator[str]:
        delta = block.pieces[-1]
        if block.kind == "content":
            logprobs, self._tokens_sent = _logprobs(block.tokens[self._tokens_sent :]), len(block.tokens)
            yield self._item_frame("output_text.delta", block, content_index=0, delta=delta, logprobs=logprobs)
        elif block.kind == "reasoning":
            yield self._item_frame("reasoning_text.delta", block, content_index=0, delta=delta)
        elif not self._toolset.origin(block.name).custom:
            yield self._item_frame("function_call_arguments.delta", block, delta=delta)

    def _close(self, block: Block) -> Iterator[str]:
        item = self._item(block, closed=True)
        self._output.append(item)
        if block.kind != "call":
            part = item["content"][0]
            text = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._item_frame(f"{part['type']}.done", block, content_index=0, **text)
            yield self._item_frame("content_part.done", block, content_index=0, part=part)
        elif item["type"] == "custom_tool_call":
            if block.cut:
                return  # Codex runs any call that is done, whatever its status, and free text has no end to miss
            yield self._item_frame("custom_tool_call_input.delta", block, delta=item["input"])
            yield self._item_frame("custom_tool_call_input.done", block, input=item["input"])
        elif not block.cut:
            yield self._item_frame("function_call_arguments.done", block, name=item["name"], arguments=block.text)
        yield self._frame("output_item.done", output_index=block.index, item=item)

    def _item(self, block: Block, *, closed: bool) -> Json:
        status = ("incomplete" if block.cut else "completed") if closed else "in_progress"
        item = {"id": _item_id(block), "status": status}
        content = [_part(block)] if closed and block.kind != "call" else []
        if block.kind == "content":
            return {**item, "type": "message", "role": "assistant", "content": content}
        if block.kind == "reasoning":
            summary = [{"type": "summary_text", "text": block.text}] if closed and self._summarise else []
            return {**item, "type": "reasoning", "summary": summary, "content": content}
        origin = self._toolset.origin(block.name)
        item |= {"call_id": f"call_{block.id}", "name": origin.name}
        if origin.namespace:
            item["namespace"] = origin.namespace
        if origin.custom:
            text = custom_input(block.text) if status == "completed" else ""
            return {**item, "type": "custom_tool_call", "input": text}
        return {**item, "type": "function_call", "arguments": block.text}

    def _response(self, status: str, **fields: Any) -> Json:
        unset = {"error": None, "incomplete_details": None, "usage": None}
        return {**self._identity, "status": status, "output": self._output, **unset, **fields}

    def _final(self, done: Done) -> Json:
        fields = {"usage": _usage(done), "lanewise": done.report}
        if done.finish.reason == "length" and self.job.controls["max_tokens"] != 0:
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"}, **fields)
        return self._response("completed", completed_at=int(time.time()), **fields)

    def _item_frame(self, kind: str, block: Block, **fields: Any) -> str:
        return self._frame(kind, item_id=_item_id(block), output_index=block.index, **fields)

    def _frame(self, kind: str, **fields: Any) -> str:
        event = {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}
        return f"event: response.{kind}\ndata: {to_json(event)}\n\n"


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": _logprobs(block.tokens)}


def _logprobs(tokens: Sequence[Token]) -> list[Json]:
    return [{**_token(token), "top_logprobs": [_token(other) for other in token.alternatives]} for token in tokens]


def _token(token: Token) -> Json:
    return {"token": token.spelling, "logprob": token.logprob, "bytes": list(token.piece)}


def _usage(done: Done) -> Json:
    return {
        "input_tokens": done.prompt_tokens,
        "input_tokens_details": {"cached_tokens": done.finish.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": done.reply_tokens,
        "output_tokens_details": {"reasoning_tokens": done.finish.reasoning_tokens},
        "total_tokens": done.prompt_tokens + done.reply_tokens,
    }
