"""From the arguments of a call for a reply to its request."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar, cast

import numpy as np
import torch

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.errors import RequestError
from lanewise.core.messages.controls import Controls
from lanewise.core.messages.request import Request
from lanewise.core.text.chat import Message, Prompt, Schema
from lanewise.core.text.grammars.constraints import Constraint
from lanewise.server.protocols.chat_request import ChatFields, read_chat

T = TypeVar("T")
Ids = Sequence[int] | np.ndarray | torch.Tensor
AnyPrompt = str | Ids | Sequence[Message]

_DEFAULTS = Controls(max_tokens=64)


class ChatArguments(TypedDict, total=False):
    """What only chat messages take. Each is the field of Chat Completions that has its name."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    thinking: bool | None
    reasoning_effort: str | None
    reasoning_budget: int | None
    continue_final_message: bool | None


class Arguments(Controls, ChatArguments, total=False):
    """All that a caller can set about one reply."""

    json_schema: Schema | None
    top_logprobs: int | None


def prepare(client: EngineClient, prompt: object, arguments: Mapping[str, Any]) -> tuple[Prompt, Request]:
    """The prompt as the core takes it, and its request."""
    refuse_unknown(arguments, Arguments)
    controls = {name: plain(value) for name, value in arguments.items() if name in Controls.__annotations__}
    read, schema = as_prompt(prompt, arguments), arguments.get("json_schema")
    constraint = None if schema is None else Constraint("json", schema, "json_schema")
    top = plain(arguments.get("top_logprobs")) or 0
    return read, client.prepare(read, _DEFAULTS | cast(Controls, controls), top_logprobs=top, constraint=constraint)


def refuse_unknown(arguments: Mapping[str, Any], known: type) -> None:
    if unknown := arguments.keys() - known.__annotations__.keys():
        raise TypeError(f"unknown control {min(unknown)!r}; the controls are {', '.join(known.__annotations__)}")


def as_prompt(prompt: object, arguments: Mapping[str, Any] = {}) -> Prompt:
    """Text, token ids, or a chat of these messages under those of the arguments that are a chat's."""
    chat = {name: plain(value) for name in ChatArguments.__annotations__ if (value := arguments.get(name)) is not None}
    items = prompt.tolist() if isinstance(prompt, np.ndarray | torch.Tensor) else prompt
    if not isinstance(items, Sequence) or isinstance(items, bytes):
        raise RequestError("prompt", "prompt must be text, a list of token ids or a list of chat messages")
    if items and isinstance(items[0], Mapping):
        return read_chat(ChatFields.read({"messages": list(items), **chat}))
    if chat:
        raise RequestError(name := min(chat), f"{name} needs a prompt of chat messages")
    return items if isinstance(items, str) else [item if type(item) is int else plain(item) for item in items]


def plain(value: Any) -> Any:
    """The value with NumPy's and torch's numbers and arrays as Python's own."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def as_tensors(named_tensors: Any) -> dict[str, torch.Tensor]:
    try:
        pairs = dict(named_tensors).items()
    except (TypeError, ValueError):
        raise RequestError("named_tensors", "named_tensors must map names to tensors, or list such pairs") from None
    for name, tensor in pairs:
        numbers = isinstance(tensor, torch.Tensor) or (isinstance(tensor, np.ndarray) and tensor.dtype.kind in "fi")
        if not (isinstance(name, str) and numbers):
            raise RequestError(
                "named_tensors", f"named_tensors must map names to tensors, which {name!r:.200} does not"
            )
    return {name: each if isinstance(each, torch.Tensor) else torch.from_numpy(each.copy()) for name, each in pairs}


def for_each(name: str, items: Iterable[Any], read: Callable[[Any], T]) -> list[T]:
    """What `read` makes of each item of an argument. An error says which item it is about."""
    results: list[T] = []
    for item in items:
        try:
            results.append(read(item))
        except RequestError as error:
            raise RequestError(error.field, f"{name}[{len(results)}]: {error.message}", error.code) from None
    return results
