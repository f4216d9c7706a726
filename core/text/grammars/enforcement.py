"""From a request to its grammar. What a caller wrote is compiled in a capped process before the loop follows it."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from lanewise.core.errors import RequestError
from lanewise.core.text.capped import Overrun, run_capped
from lanewise.core.text.chat import Chat, Tool
from lanewise.core.text.grammars.constraints import Constraint
from lanewise.core.text.grammars.demand import Callee, Demand
from lanewise.core.text.grammars.grammar import refusal, write_grammar
from lanewise.core.text.grammars.openers import openers_of
from lanewise.core.text.markup import Calls, Opening
from lanewise.core.text.tokenizer import Tokenizer

MAX_ENFORCED_BYTES = 1 << 19  # of all the tools' schemas that one request enforces


def text_grammar(constraint: Constraint) -> str:
    """The checked grammar of the reply to a raw prompt."""
    return _grammar(Demand(constraint.checked()))


def reply_grammar(tokenizer: Tokenizer, chat: Chat, opening: Opening, constraint: Constraint | None) -> str | None:
    """The checked grammar of a chat's reply; None if any reply will do. The chat's tools have been checked."""
    form, tools = tokenizer.markup.calls if chat.tools else None, chat.callable_tools
    content = _content(chat, constraint, form)
    limited = not tools or not chat.parallel_calls or any(tool.strict for tool in tools)
    if content is None and not (form and (chat.must_call or limited)):
        return None
    callees = tuple(_callee(tool, chat.must_call) for tool in tools)
    if sum(len(callee.schema) for callee in callees) > MAX_ENFORCED_BYTES:
        message = f"tools cannot be enforced together: their schemas have more than {MAX_ENFORCED_BYTES:,} bytes"
        raise RequestError("tools", message)
    barred = () if tools else tuple(tool.name for tool in chat.tools)
    forced = openers_of(tokenizer, chat, form, opening) if form and chat.must_call else None
    return _grammar(Demand(content, tokenizer.markup, opening, callees, barred, chat.parallel_calls, forced))


def _content(chat: Chat, constraint: Constraint | None, form: Calls | None) -> Constraint | None:
    if chat.schema is not None:
        if constraint:
            raise RequestError(constraint.field, f"{constraint.field} cannot be combined with a response format")
        constraint = Constraint("json", chat.schema, "response_format")
    if constraint is None:
        return None
    field = constraint.field
    if _is_begun(chat):
        raise RequestError(field, f"{field} cannot be enforced on a reply that is already begun")
    if form and form.alone and chat.tool_choice == "auto":
        raise RequestError(field, f"{field} cannot be combined with tools, as this model's calls are plain JSON")
    return constraint.checked()


def _is_begun(chat: Chat) -> bool:
    return chat.continued and bool(chat.messages[-1].get("content"))


def _callee(tool: Tool, forced: bool) -> Callee:
    """A tool as the grammar takes it.

    A call that is forced keeps to its schema too, if that can be enforced.
    """
    if not tool.strict:
        return Callee(tool.name, json.dumps(tool.enforced)) if forced else Callee(tool.name)
    subject = "the grammar of the tool" if tool.narrowed else "the schema of the strict tool"
    return Callee(tool.name, json.dumps(tool.enforced), f"{subject} {tool.name}")


def _grammar(demand: Demand) -> str:
    try:
        grammar = _written(demand)
    except Overrun as error:
        raise refusal(demand, error) from None
    if isinstance(grammar, RequestError):
        raise RequestError(grammar.field, grammar.message)
    return grammar


@lru_cache(maxsize=64)
def _written(demand: Demand) -> str | RequestError:
    """A demand's grammar or refusal, from the capped process.

    Agents send the same tools with every turn. An overrun is not remembered, as the machine may have caused it.
    """
    loose = replace(demand, tools=tuple(tool if tool.subject else Callee(tool.name) for tool in demand.tools))
    if loose != demand:
        with suppress(Overrun):
            if isinstance(grammar := run_capped(write_grammar, demand), str):
                return grammar
    return run_capped(write_grammar, loose)
