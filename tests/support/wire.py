"""The three chat protocols through their official SDKs, behind one face. Every reply and event is validated."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import anthropic
import openai
from anthropic.types import Message, RawMessageStreamEvent
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_RESPONSES_EVENT, _MESSAGES_EVENT = TypeAdapter(ResponseStreamEvent), TypeAdapter(RawMessageStreamEvent)

_RESPONSES_ORDER = re.compile(
    r"created (in_progress )+(output_item\.added ("
    r"content_part\.added ((reasoning_text|output_text)\.delta )+(reasoning_text|output_text)\.done content_part\.done "
    r"|((function_call_arguments|custom_tool_call_input)\.(delta|done) )*"
    r")(output_item\.done )?)*(completed|incomplete) "
)
_MESSAGES_ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )*content_block_stop )*message_delta message_stop "
)


@dataclass
class Said:
    """A reply, in no protocol's words."""

    raw: Any
    end: str  # as the protocol says it
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int
    reasoning_tokens: int
    reasoning: str = ""
    content: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)  # those that a client would run
    events: list[dict] = field(default_factory=list)


def records(stream: str) -> list[dict]:
    """The data of a stream whose every record names its type in an `event:` line."""
    named = [re.fullmatch(r"event: (.+)\ndata: (.+)", record).groups() for record in stream.split("\n\n")[:-1]]
    events = [json.loads(data) for _, data in named]
    assert [event["type"] for event in events] == [name for name, _ in named]
    return events


class Wire:
    path: str
    limit: str  # the field that limits a reply
    stopped: str  # how it says that a reply ended: by itself, with calls, and at its limit
    called: str
    cut: str

    def __init__(self, root: str, stream: bool = False) -> None:
        self.stream = stream
        self.sdk = self._connect(root.rstrip("/"), api_key="local", max_retries=0, timeout=120)

    def _connect(self, root: str, **options: Any) -> Any:
        return openai.OpenAI(base_url=f"{root}/v1", **options)

    def ask(self, text: str = "Hello", /, **body: Any) -> Said:
        return self.send(self.question(text) | body)

    def question(self, text: str) -> dict:
        return {"messages": [{"role": "user", "content": text}]}


class ChatWire(Wire):
    path, limit, stopped, called, cut = "/v1/chat/completions", "max_tokens", "stop", "tool_calls", "length"

    def tools(self, *functions: dict, forced: str | None = None) -> dict:
        choice = {"tool_choice": {"type": "function", "function": {"name": forced}}} if forced else {}
        return {"tools": [{"type": "function", "function": function} for function in functions], **choice}

    def schema(self, schema: dict) -> dict:
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}

    def answered(self, body: dict, said: Said, result: str) -> dict:
        message = said.raw.choices[0].message
        results = [{"role": "tool", "tool_call_id": call.id, "content": result} for call in message.tool_calls]
        return body | {"messages": [*body["messages"], message.to_dict(), *results]}

    def send(self, body: dict) -> Said:
        create = self.sdk.chat.completions.with_raw_response.create
        if not self.stream:
            raw = create(model="any", messages=[], extra_body=body)
            return self._said(ChatCompletion.model_validate_json(raw.text))
        raw = create(model="any", messages=[], stream=True, stream_options={"include_usage": True}, extra_body=body)
        return self.read(raw.http_response.read().decode())

    def read(self, stream: str) -> Said:
        *lines, done, rest = stream.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        chunks = [ChatCompletionChunk.model_validate_json(line.removeprefix("data: ")) for line in lines]
        *deltas, finish, usage = chunks
        assert len({chunk.id for chunk in chunks}) == 1
        assert deltas[0].choices[0].delta.role == "assistant"
        assert not any(chunk.choices[0].finish_reason or chunk.usage for chunk in deltas)
        assert finish.choices[0].finish_reason
        assert usage.choices == []
        state = ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
        return self._said(state.current_completion_snapshot, events=[chunk.to_dict() for chunk in chunks])

    def _said(self, reply: ChatCompletion, **more: Any) -> Said:
        (choice,), usage = reply.choices, reply.usage
        assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
        calls = choice.message.tool_calls if choice.finish_reason == "tool_calls" else []
        return Said(
            reply,
            choice.finish_reason,
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            usage.completion_tokens,
            usage.completion_tokens_details.reasoning_tokens,
            getattr(choice.message, "reasoning_content", ""),
            choice.message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            **more,
        )


class ResponsesWire(Wire):
    path, limit, stopped, called, cut = "/v1/responses", "max_output_tokens", "completed", "completed", "incomplete"

    def question(self, text: str) -> dict:
        return {"input": [{"role": "user", "content": text}]}

    def tools(self, *functions: dict, forced: str | None = None) -> dict:
        choice = {"tool_choice": {"type": "function", "name": forced}} if forced else {}
        return {"tools": [{"type": "function", **function} for function in functions], **choice}

    def schema(self, schema: dict) -> dict:
        return {"text": {"format": {"type": "json_schema", "name": "answer", "schema": schema}}}

    def answered(self, body: dict, said: Said, result: str) -> dict:
        items = [item.to_dict() for item in said.raw.output]
        results = [
            {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": result}
            for item in items
            if "call_id" in item
        ]
        return body | {"input": [*body["input"], *items, *results]}

    def send(self, body: dict) -> Said:
        if not self.stream:
            raw = self.sdk.responses.with_raw_response.create(model="any", extra_body=body)
            return self._said(Response.model_validate_json(raw.text))
        with self.sdk.responses.stream(model="any", input="", extra_body=body) as stream:
            text = stream._response.read().decode()
            stream.until_done()
        return self.read(text)

    def read(self, stream: str) -> Said:
        events = records(stream)
        typed = [_RESPONSES_EVENT.validate_python(event) for event in events]
        assert [event.sequence_number for event in typed] == list(range(len(typed)))
        assert _RESPONSES_ORDER.fullmatch("".join(f"{event.type.removeprefix('response.')} " for event in typed))
        final = events[-1]["response"]
        for index, item in enumerate(final["output"]):
            own = [event for event in events if event.get("output_index") == index]
            assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
            whole = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
            assert "".join(event.get("delta", "") for event in own) == whole
            assert own[-1]["item"] == item or item["status"] == "incomplete"
        return self._said(typed[-1].response, events=events)

    def _said(self, reply: Response, **more: Any) -> Said:
        usage = reply.usage
        assert usage.total_tokens == usage.input_tokens + usage.output_tokens
        return Said(
            reply,
            reply.status,
            usage.input_tokens,
            usage.input_tokens_details.cached_tokens,
            usage.output_tokens,
            usage.output_tokens_details.reasoning_tokens,
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [
                (item.name, json.loads(item.arguments) if item.type == "function_call" else item.input)
                for item in reply.output
                if item.type.endswith("_call") and item.status == "completed"
            ],
            **more,
        )


class MessagesWire(Wire):
    path, limit, stopped, called, cut = "/v1/messages", "max_tokens", "end_turn", "tool_use", "max_tokens"

    def _connect(self, root: str, **options: Any) -> Any:
        return anthropic.Anthropic(base_url=root, **options)

    def question(self, text: str) -> dict:
        return {**super().question(text), "thinking": {"type": "adaptive"}}

    def tools(self, *functions: dict, forced: str | None = None) -> dict:
        choice = {"tool_choice": {"type": "tool", "name": forced}} if forced else {}
        return {"tools": [{**function, "input_schema": function["parameters"]} for function in functions], **choice}

    def schema(self, schema: dict) -> dict:
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def answered(self, body: dict, said: Said, result: str) -> dict:
        blocks = [block.to_dict() for block in said.raw.content]
        results = [{"type": "tool_result", "tool_use_id": b["id"], "content": result} for b in blocks if "id" in b]
        turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        return body | {"messages": [*body["messages"], *turns]}

    def send(self, body: dict) -> Said:
        given = {"model": "any", "max_tokens": 32000, "messages": [], "extra_body": body}
        if not self.stream:
            return self._said(Message.model_validate_json(self.sdk.messages.with_raw_response.create(**given).text()))
        with self.sdk.messages.stream(**given) as stream:
            events = self._events(stream.response.read().decode())
            return self._said(stream.get_final_message(), events=events)

    def read(self, stream: str) -> Said:
        events = self._events(stream)
        blocks = [event["content_block"] | {"partial_json": ""} for event in events if "content_block" in event]
        for event in events:
            if event["type"] == "content_block_delta":
                (key,) = event["delta"].keys() - {"type"}
                blocks[event["index"]][key] += event["delta"][key]
        content = [block | {"input": json.loads(block["partial_json"] or "{}")} for block in blocks]
        message = events[0]["message"] | events[-2]["delta"] | {"usage": events[-2]["usage"], "content": content}
        return self._said(Message.model_validate(message), events=events)

    def _events(self, stream: str) -> list[dict]:
        events = [event for event in records(stream) if event["type"] != "ping"]
        assert _MESSAGES_ORDER.fullmatch("".join(f"{_MESSAGES_EVENT.validate_python(e).type} " for e in events))
        opening, closing = events[0]["message"]["usage"], events[-2]["usage"]
        assert all(opening[name] == closing[name] for name in ("input_tokens", "cache_read_input_tokens"))
        return events

    def _said(self, reply: Message, **more: Any) -> Said:
        usage = reply.usage
        return Said(
            reply,
            reply.stop_reason,
            usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
            usage.cache_read_input_tokens,
            usage.output_tokens,
            usage.output_tokens_details.thinking_tokens,
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(b.name, b.input) for b in reply.content if b.type == "tool_use" and reply.stop_reason == "tool_use"],
            **more,
        )


WIRES = (ChatWire, ResponsesWire, MessagesWire)


def call(name: str, **arguments: str) -> str:
    """A tool call as Qwen3.5 writes it."""
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{written}</function>\n</tool_call>"
