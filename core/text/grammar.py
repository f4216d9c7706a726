"""The grammar of a whole reply: free reasoning, then whatever the request demands of content and calls."""

import json
from dataclasses import replace
from functools import lru_cache

from lanewise.core.errors import RequestError
from lanewise.core.text.arguments import any_arguments, arguments_of
from lanewise.core.text.chat import Chat, Schema, Tool
from lanewise.core.text.constraints import Constraint
from lanewise.core.text.lark import ANY, GAP, INDENTED, Rules, Unsupported, literal, without
from lanewise.core.text.markup import Calls, Marker, Markup, Opening, between_placeholders
from lanewise.core.text.matcher import grammar_fault
from lanewise.core.text.schemas import check_schema

MAX_ENFORCED_BYTES = 1 << 19  # of all the tools' schemas that one request enforces


def reply_grammar(chat: Chat, markup: Markup, opening: Opening, constraint: Constraint | None = None) -> str | None:
    """None if any reply will do. The chat's tools have been checked."""
    if constraint and constraint.kind != "json":
        raise RequestError(constraint.field, f"{constraint.field} cannot be enforced")
    chat = replace(chat, schema=constraint.source) if constraint else chat
    form, tools = markup.calls if chat.tools else None, chat.callable_tools
    limited = not tools or not chat.parallel_calls or any(tool.strict for tool in tools)
    if chat.schema is None and not (form and (chat.must_call or limited)):
        return None
    if chat.schema is not None:
        _check_format(chat, chat.schema, form)
    try:
        grammar = _Reply(chat, markup).grammar(opening)
        if fault := grammar_fault(grammar):
            raise Unsupported(fault)
    except Unsupported as error:
        raise RequestError("tools", f"tools cannot be enforced together: {error}") from None
    return grammar


class _Reply:
    def __init__(self, chat: Chat, markup: Markup) -> None:
        self._chat, self._thought, self._form, self._tail = chat, markup.thought, markup.calls, markup.tail
        self._rules = Rules()
        self._free = chat.schema is None and not chat.must_call  # its content is any text
        self._calls = self._calls_after_opener(self._form) if self._form and chat.callable_tools else None

    def grammar(self, opening: Opening) -> str:
        rules, framing = self._rules, "" if self._free else literal(opening.framing)
        if self._thought is None or opening.part == "content":
            return rules.grammar(f"{framing} {self._answer()}")
        reasoning = self._reasoning_and_answer(Marker.of(self._thought.closer))
        if opening.part == "reasoning":
            return rules.grammar(reasoning)
        opener = rules.shortest(f"{GAP if self._free else ''} {literal(self._thought.opener.strip())}")
        return rules.grammar(f"{opener} {reasoning} | {self._answer()}")

    def _reasoning_and_answer(self, closer: Marker) -> str:
        """Reasoning is any bytes up to its closer, which therefore fits anywhere, or up to a call."""
        framing = "" if self._free else literal(closer.after)
        ways = [f"{self._up_to(closer.tag)} {framing} {self._answer()}"]
        if self._form and self._calls and not self._form.alone:
            ways.append(f"{self._up_to(self._form.opener)} {self._calls}")
        return self._rules.rule(*ways)

    def _answer(self) -> str:
        rules, form, chat = self._rules, self._form, self._chat
        ways = []
        if chat.schema is not None and not chat.must_call:
            ways.append(rules.json(chat.schema, INDENTED))
        if form and self._calls and self._free:
            start = rules.shortest(f"{GAP} {literal(form.opener)}") if form.alone else self._up_to(form.opener)
            ways += [f"{start} {self._calls}", f"{ANY}?"]
        elif form and self._calls:
            ways.append(f"({literal(form.opener)} | {literal(form.before + form.opener)}) {self._calls}")
        elif form and self._free:
            text = f"{ANY} & ~({GAP} {literal(form.first_tag)} {ANY})" if form.alone else without(form.first_tag)
            ways.append(f"{rules.lexeme(text)}?")
        return rules.rule(*ways)

    def _calls_after_opener(self, form: Calls) -> str:
        opener, after_name, closer = between_placeholders(form.call)
        enforced = [tool for tool in self._chat.callable_tools if tool.strict or self._chat.must_call]
        if sum(len(json.dumps(tool.enforced)) for tool in enforced) > MAX_ENFORCED_BYTES:
            raise Unsupported(f"their schemas have more than {MAX_ENFORCED_BYTES:,} bytes")
        named = [
            f"{literal(tool.name + after_name)} {self._arguments(form, tool)}" for tool in self._chat.callable_tools
        ]
        call = self._rules.rule(f"{self._rules.rule(*named)} {literal(closer)}")
        more = f"({literal(form.between + opener)} {call})*" if self._chat.parallel_calls and not form.alone else ""
        tail = f"{literal(self._tail)}?" if self._tail else ""
        return self._rules.rule(f"{call} {more} {literal(between_placeholders(form.block)[1])} {tail}")

    def _arguments(self, form: Calls, tool: Tool) -> str:
        """A call that is forced keeps to its schema too, if that can be enforced."""
        if tool.strict or self._chat.must_call:
            if not (fault := _arguments_fault(form, json.dumps(tool.enforced))):
                return arguments_of(self._rules, form, tool.enforced)
            if tool.strict:
                subject = "the grammar of the tool" if tool.narrowed else "the schema of the strict tool"
                raise RequestError("tools", f"{subject} {tool.name} cannot be enforced: {fault}")
        return any_arguments(self._rules, form)

    def _up_to(self, tag: str) -> str:
        return self._rules.shortest(f"{ANY} {literal(tag)}")


def _check_format(chat: Chat, schema: Schema, form: Calls | None) -> None:
    check_schema("response_format", "the schema of response_format", schema)
    if chat.continued and chat.messages[-1].get("content"):
        raise RequestError("response_format", "response_format cannot be enforced on a reply that is already begun")
    if form and form.alone and chat.tool_choice == "auto":
        message = "response_format cannot be combined with tools, as this model's calls are plain JSON too"
        raise RequestError("response_format", message)
    if fault := _schema_fault(schema):
        raise RequestError("response_format", f"the schema of response_format cannot be enforced: {fault}")


def _schema_fault(schema: Schema) -> str | None:
    rules = Rules()
    return grammar_fault(rules.grammar(rules.json(schema, INDENTED)))


@lru_cache(maxsize=256)
def _arguments_fault(form: Calls, spelt: str) -> str | None:
    rules, schema = Rules(), json.loads(spelt)
    try:
        return _schema_fault(schema) or grammar_fault(rules.grammar(arguments_of(rules, form, schema) + ' "."'))
    except Unsupported as error:
        return str(error)
    except (AttributeError, TypeError, ValueError) as error:  # in a part that llguidance had no need to read
        return f"a keyword has a value of the wrong type ({error})"
