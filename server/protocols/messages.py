"""Anthropic's Messages."""

import json
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.errors import RequestError
from lanewise.core.messages.controls import namespace_of
from lanewise.core.text.chat import Chat
from lanewise.server.bodies import to_json
from lanewise.server.exchange import Done, Event, Exchange, Fault, Json, Start
from lanewise.server.protocols.blocks import Block, Blocks, Step
from lanewise.server.protocols.errors import anthropic_error
from lanewise.server.protocols.fields import renamed
from lanewise.server.protocols.messages_request import MessagesFields, read_job, signature

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(Exchange):
    def __init__(self, body: Json, model: str) -> None:
        fields = MessagesFields.read_body(body)
        self.job = read_job(fields)
        chat = self.job.prompt
        assert isinstance(chat, Chat)
        self._identity = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._blocks = Blocks(reasoning=chat.thinking is not False)
        self._hide_thinking = not fields.shows_reasoning

    def whole(self, events: Sequence[Event]) -> Json:
        """A call that was cut off is left out: as an object, its input could only look complete."""
        done = events[-1]
        assert isinstance(done, Done)
        self._blocks.take(events)
        content = [self._content(block) for block in self._blocks.all if not (block.kind == "call" and block.cut)]
        return {
            **self._identity,
            "content": content,
            **self._stop(done),
            "usage": _usage(done),
            "lanewise": done.report,
        }

    def frames(self, event: Event) -> Iterator[str]:
        if isinstance(event, Start):
            usage = {**_input_usage(event.prompt_tokens, event.cached_tokens), "output_tokens": 0}
            message: Json = {
                **self._identity,
                "content": [],
                "stop_reason": None,
                "stop_sequence": None,
                "usage": usage,
            }
            yield _frame("message_start", message=message)
        for step, block in self._blocks.steps(event):
            yield from self._step_frames(step, block)
        if isinstance(event, Done):
            yield _frame("message_delta", delta=self._stop(event), usage=_usage(event), lanewise=event.report)
            yield _frame("message_stop")

    def keep_alive(self) -> str:
        return _frame("ping")

    def fault_frame(self, fault: Fault) -> str:
        return _frame("error", error=anthropic_error(fault)["error"])

    def _step_frames(self, step: Step, block: Block) -> Iterator[str]:
        thinking = block.kind == "reasoning"
        if step is Step.OPEN:
            yield _frame("content_block_start", index=block.index, content_block=self._content(block))
        elif step is Step.CLOSE:
            if thinking:
                yield _delta(block, "signature_delta", "signature", self._content(block)["signature"])
            yield _frame("content_block_stop", index=block.index)
        elif not (thinking and self._hide_thinking):
            yield _delta(block, *_DELTAS[block.kind], block.pieces[-1])

    def _content(self, block: Block) -> Json:
        text = block.text
        if block.kind == "content":
            return {"type": "text", "text": text}
        if block.kind == "call":
            return {
                "type": "tool_use",
                "id": f"toolu_{block.id}",
                "name": block.name,
                "input": json.loads(text or "{}"),
            }
        shown, hidden = ("", text) if self._hide_thinking else (text, "")
        return {"type": "thinking", "thinking": shown, "signature": signature(hidden) if text else ""}

    def _stop(self, done: Done) -> Json:
        if done.finish.reason == "length":
            asked = done.reply_tokens == self.job.controls["max_tokens"]
            reason = "max_tokens" if asked else "model_context_window_exceeded"
        elif done.finish.stop is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self._blocks.awaits_results else "end_turn"
        return {"stop_reason": reason, "stop_sequence": done.finish.stop}


def count_tokens(engine: EngineClient, body: Json, owner: str) -> Json:
    """Also of a prompt that is too long for the context: clients ask in order to find that out."""
    job = read_job(MessagesFields.read_body(body))
    assert isinstance(job.prompt, Chat)
    try:
        namespace = namespace_of(owner, job.controls.get("cache_salt"))
        return {"input_tokens": len(engine.encode(job.prompt, job.special_tokens, namespace))}
    except RequestError as error:
        raise renamed(error, job.names) from None


def _frame(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"


def _delta(block: Block, kind: str, field: str, text: str) -> str:
    return _frame("content_block_delta", index=block.index, delta={"type": kind, field: text})


def _input_usage(prompt_tokens: int, cached_tokens: int) -> Json:
    """Clients add the three up."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
    }


def _usage(done: Done) -> Json:
    return {
        **_input_usage(done.prompt_tokens, done.finish.cached_tokens),
        "output_tokens": done.reply_tokens,
        "output_tokens_details": {"thinking_tokens": done.finish.reasoning_tokens},
    }
