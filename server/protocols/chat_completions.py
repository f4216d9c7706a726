"""OpenAI's Chat Completions."""

from collections.abc import Iterator, Sequence

from lanewise.core.errors import RequestError
from lanewise.server.exchange import Done, Echo, Json, Text, Token
from lanewise.server.protocols.blocks import Block, Blocks, Step
from lanewise.server.protocols.chat_request import ChatFields, read_chat
from lanewise.server.protocols.openai import ChoiceWriter, OpenAIExchange

_TEXT_FIELDS = {"reasoning": "reasoning_content", "content": "content"}


class ChatCompletion(OpenAIExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_in_choice = False

    def __init__(self, body: Json, model: str) -> None:
        fields = ChatFields.read_body(body)
        if fields.top_logprobs and not fields.logprobs:
            raise RequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        logprobs = fields.top_logprobs if fields.logprobs else None
        self._begin(fields, fields.job(read_chat(fields), logprobs), model)
        self._shows_reasoning = fields.shows_reasoning

    def opening(self) -> Iterator[str]:
        """Clients look for the prompt's ids in a choice's first chunk, so with those it waits for them."""
        for index in range(0 if self.job.echoes else self.job.choices):
            yield self._choice_chunk(index, _first_chunk())

    def _writer(self, index: int) -> ChoiceWriter:
        return _Message(self._shows_reasoning, self.job.logprobs is not None)


class _Message(ChoiceWriter):
    """A choice's reasoning, content and calls."""

    def __init__(self, reasoning: bool, logprobs: bool) -> None:
        self._blocks, self._shows_logprobs = Blocks(reasoning=reasoning), logprobs
        self._calls = 0

    def whole(self, echo: Echo | None, text: Text, done: Done) -> Json:
        self._blocks.take([text, done])
        content, reasoning = ("".join(b.text for b in self._blocks.of(kind)) for kind in ("content", "reasoning"))
        calls = [_call(block) for block in self._blocks.of("call")]
        message: Json = {
            "role": "assistant",
            "content": content or (None if calls or reasoning else ""),
            "refusal": None,
        }
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return {"message": message, "logprobs": self._logprobs(text.tokens)}

    def chunk(self, event: Echo | Text | Done) -> Json | None:
        if isinstance(event, Echo):
            return _first_chunk()
        delta: Json = {}
        for step, block in self._blocks.steps(event):
            if block.kind == "call":
                self._add_call_delta(delta, step, block)
            elif step is Step.GROW:
                field = _TEXT_FIELDS[block.kind]
                delta[field] = delta.get(field, "") + block.pieces[-1]
        if isinstance(event, Done):
            return {"delta": delta, "logprobs": None}
        return {"delta": delta, "logprobs": self._logprobs(event.tokens)} if delta or event.tokens else None

    def _add_call_delta(self, delta: Json, step: Step, block: Block) -> None:
        """A chunk has at most one entry for a call."""
        if step is Step.OPEN:
            delta.setdefault("tool_calls", []).append({"index": self._calls, **_call(block)})
            self._calls += 1
        elif step is Step.GROW:
            entries = delta.setdefault("tool_calls", [{"index": self._calls - 1, "function": {"arguments": ""}}])
            entries[-1]["function"]["arguments"] += block.pieces[-1]

    def finish_reason(self, done: Done) -> str:
        return "tool_calls" if done.finish.reason == "stop" and self._blocks.awaits_results else done.finish.reason

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        if not (tokens and self._shows_logprobs):
            return None
        content = [{**_token(t), "top_logprobs": [_token(other) for other in t.alternatives]} for t in tokens]
        return {"content": content, "refusal": None}


def _first_chunk() -> Json:
    return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}


def _call(block: Block) -> Json:
    return {"id": f"call_{block.id}", "type": "function", "function": {"name": block.name, "arguments": block.text}}


def _token(token: Token) -> Json:
    return {"token": token.spelling, "logprob": token.logprob, "bytes": list(token.piece) or None}
