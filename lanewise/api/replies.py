"""From a stream's updates to its reply."""

import contextlib
import json
from collections.abc import Iterator, Sequence

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.messages.request import Request, Update
from lanewise.core.text.chat import Prompt
from lanewise.core.text.replies.parts import CallArguments, CallStart, Content, Part, Reasoning
from lanewise.reply import Reply, ToolCall


def reply_of(client: EngineClient, prompt: Prompt, request: Request, updates: Sequence[Update]) -> Reply:
    finish, parser = updates[-1].finish, client.parser(prompt, request)
    assert finish is not None
    text = "".join(update.text for update in updates)
    parts = parser.feed(text) if text else []
    parts += parser.finish(cut=finish.reason == "length" or finish.stop is not None)
    return Reply(
        text=text,
        token_ids=[token for update in updates for token in update.tokens],
        logprobs=[logprob for update in updates for logprob in update.logprobs],
        finish_reason=finish.reason,
        seed=request.sampling.seed,
        cached_tokens=finish.cached_tokens,
        rounds=finish.rounds,
        drafted=finish.drafted,
        accepted=finish.accepted,
        compression=updates[-1].compression,
        content="".join(part.text for part in parts if isinstance(part, Content)),
        reasoning="".join(part.text for part in parts if isinstance(part, Reasoning)),
        tool_calls=list(_calls(parts, f"call_{len(request.prompt)}")),
        top_logprobs=[dict(top) for update in updates for top in update.top_logprobs],
        prompt_token_ids=list(request.prompt),
    )


def _calls(parts: Sequence[Part], stem: str) -> Iterator[ToolCall]:
    """The calls that are whole. Their ids are unique in a conversation, and the same whenever the reply is."""
    calls: list[tuple[str, list[str]]] = []
    for part in parts:
        if isinstance(part, CallStart):
            calls.append((part.name, []))
        elif isinstance(part, CallArguments):
            calls[-1][1].append(part.text)
    for index, (name, pieces) in enumerate(calls):
        with contextlib.suppress(ValueError, RecursionError):
            yield ToolCall(f"{stem}_{index}", name, json.loads("".join(pieces)))
