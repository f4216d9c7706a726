"""The grammar of a whole reply: free reasoning, then whatever the request demands of content and calls."""

import json
import re
from functools import lru_cache

from llguidance import LLMatcher

from lanewise.core.errors import RequestError
from lanewise.core.text.channels import AS_JSON, CHANNEL, END, MESSAGE, START, TO_TOOL
from lanewise.core.text.grammars.alphabets import Alphabet
from lanewise.core.text.grammars.arguments import arguments_of
from lanewise.core.text.grammars.constraints import Constraint
from lanewise.core.text.grammars.demand import Callee, Demand
from lanewise.core.text.grammars.gbnf import is_gbnf, lark_of_gbnf
from lanewise.core.text.grammars.lark import ANY, GAP, Rules, Unsupported, literal, without
from lanewise.core.text.grammars.patterns import lark_tokens
from lanewise.core.text.grammars.regexes import matching
from lanewise.core.text.grammars.trial import LIMITS, one_line, try_out
from lanewise.core.text.grammars.values import Values
from lanewise.core.text.markup import Calls, Marker, between_placeholders

_NOT_TEXT = re.compile(r"<|@|\b(?:stop|max_tokens|temperature) =")
_ID = "/[A-Za-z0-9]{9}/"  # of a call, where the model makes one up
_FORMAT = f'(" json" | " "? {literal(AS_JSON)})?'  # in a header


def write_grammar(demand: Demand) -> str | RequestError:
    """The grammar, once it has been tried, or the refusal. This runs in a capped process."""
    try:
        if content := demand.content:
            try:
                rules = Rules()
                try_out(rules.grammar(_content_of(rules, content)))
            except Unsupported as error:
                return RequestError(content.field, f"{content.subject} cannot be enforced: {error}")
        grammar = (_Channels if demand.markup.channels else _Reply)(demand).grammar()
        try_out(grammar)
    except Unsupported as error:
        return refusal(demand, error)
    except RequestError as error:
        return error
    return grammar


def refusal(demand: Demand, cause: Exception) -> RequestError:
    """The error for a grammar that fails as a whole, with no one part known to be at fault."""
    subjects = [demand.content.subject] if demand.content else []
    subject = " and ".join(subjects + ["tools"] * bool(demand.tools or not subjects))
    return RequestError(demand.content.field if demand.content else "tools", f"{subject} cannot be enforced: {cause}")


class _Reply:
    def __init__(self, demand: Demand) -> None:
        self._demand, self._thought, self._form = demand, demand.markup.thought, demand.markup.calls
        self._rules = Rules()
        self._written: dict[str, str] = {}  # the rule for the arguments of each schema
        self._free = demand.content is None and demand.forced is None  # its content is any text
        self._calls = self._calls_after_opener(self._form) if self._form and demand.tools else None
        self._content = _content_of(self._rules, demand.content) if demand.content and not demand.forced else None

    def grammar(self) -> str:
        rules, opening, forced = self._rules, self._demand.opening, self._demand.forced
        direct = f"{rules.spelt(forced.direct)} {self._calls}" if forced else self._answer(opening.framing)
        if self._thought is None or opening.part == "content":
            return rules.grammar(direct)
        reasoning = self._reasoning_and_answer(Marker.of(self._thought.closer))
        if opening.part == "reasoning":
            return rules.grammar(reasoning)
        if forced:
            return rules.grammar(f"{rules.spelt(forced.thought)} {reasoning} | {direct}")
        opener = rules.shortest(f"{GAP if self._free else ''} {literal(self._thought.opener.strip())}")
        return rules.grammar(f"{opener} {reasoning} | {direct}")

    def _reasoning_and_answer(self, closer: Marker) -> str:
        """The rule for reasoning and what follows it.

        Reasoning is any bytes up to its closer, which therefore fits anywhere, or up to a call.
        """
        forced = self._demand.forced
        answer = f"{self._rules.spelt(forced.reasoned)} {self._calls}" if forced else self._answer(closer.after)
        ways = [f"{self._up_to(closer.tag)} {answer}"]
        if self._form and self._calls and not self._form.alone:
            ways.append(f"{self._up_to(self._form.opener)} {self._calls}")
        return self._rules.rule(*ways)

    def _answer(self, framing: str) -> str:
        rules, form = self._rules, self._form
        ways = [self._content] if self._content else []
        if form and self._calls and self._free:
            start = rules.shortest(f"{GAP} {literal(form.opener)}") if form.alone else self._up_to(form.opener)
            ways += [f"{start} {self._calls}", f"{ANY}?"]
        elif form and self._calls:
            ways.append(f"({literal(form.opener)} | {literal(form.before + form.opener)}) {self._calls}")
        elif form and self._free:
            ways.append(f"{rules.lexeme(self._without_calls(form))}?")
        return f"{'' if self._free else literal(framing)} {rules.rule(*ways)}"

    def _without_calls(self, form: Calls) -> str:
        """Text without the tags of a call, and without the start of a call in JSON that lacks them."""
        if form.alone:
            return f"{ANY} & ~({GAP} {literal(form.first_tag)} {ANY})"
        heads = [form.head + name + '"' for name in self._demand.barred if form.head.startswith("{")]
        return without(*(tag.removesuffix(">") if tag in form.wrappers else tag for tag in form.starts), *heads)

    def _calls_after_opener(self, form: Calls) -> str:
        rules, demand = self._rules, self._demand
        opener, _, rest = form.call.partition("{name}")
        after_name, _, closer = rest.partition("{arguments}")
        named = [f"{_with_id(after_name, tool.name)} {self._arguments(form, tool)}" for tool in demand.tools]
        call = rules.rule(f"{rules.rule(*named)} {_with_id(closer)}")
        further = rules.spelt(demand.forced.further) if demand.forced else literal(form.between + opener)
        more = f"({further} {call})*" if demand.parallel and not form.alone else ""
        tail = f"{literal(demand.markup.tail)}?" if demand.markup.tail else ""
        return rules.rule(f"{call} {more} {literal(between_placeholders(form.block)[1])} {tail}")

    def _arguments(self, form: Calls, tool: Callee) -> str:
        fault = _arguments_fault(form, tool.schema)
        if fault and tool.subject:
            raise RequestError("tools", f"{tool.subject} cannot be enforced: {fault}")
        schema = "{}" if fault else tool.schema
        if schema not in self._written:
            self._written[schema] = arguments_of(self._rules, form, json.loads(schema))
        return self._written[schema]

    def _up_to(self, tag: str) -> str:
        return self._rules.shortest(f"{ANY} {literal(tag)}")


class _Channels(_Reply):
    """A reply in channels: perhaps reasoning, perhaps a remark, and then a call or the answer.

    Each header is one lexeme, since they start alike and the lexer never goes back.
    """

    def grammar(self) -> str:
        rules, part = self._rules, self._demand.opening.part
        text = f"{self._up_to(END)} {literal(START)}"
        content = f"{rules.lexeme(without(END))}?" if self._free else self._content
        if part == "content":
            return rules.grammar(content or f"{literal(END + START)} {self._calls}")
        answer = rules.lexeme(f"{literal(CHANNEL + 'final')} {_FORMAT} {literal(MESSAGE)}")
        last = rules.rule(*filter(None, (self._calls, content and f"{answer} {content}")))
        remark = f"({literal(f'{CHANNEL}commentary{MESSAGE}')} {text})?" if self._free and self._calls else ""
        reasoning = text if part == "reasoning" else f"({literal(f'{CHANNEL}analysis{MESSAGE}')} {text})?"
        return rules.grammar(f"{reasoning} {remark} {last}")

    def _calls_after_opener(self, form: Calls) -> str:
        """One call, with its header. Models name the tool after the channel, and templates before it."""
        rules, channel, ways = self._rules, f"{CHANNEL}commentary", []
        for tool in self._demand.tools:
            names = f"{literal(channel + TO_TOOL + tool.name)} | {literal(TO_TOOL + tool.name + channel)}"
            ways.append(f"{rules.lexeme(f'({names}) {_FORMAT} {literal(MESSAGE)}')} {self._arguments(form, tool)}")
        return rules.rule(*ways)


def _with_id(text: str, before: str = "") -> str:
    first, *others = text.split("{id}")
    return f" {_ID} ".join(map(literal, [before + first, *others]))


@lru_cache(maxsize=256)
def _arguments_fault(form: Calls, schema: str) -> str | None:
    rules = Rules()
    try:
        try_out(rules.grammar(arguments_of(rules, form, json.loads(schema)) + ' "."'))
    except Unsupported as error:
        return str(error)
    except RecursionError:
        return "it is nested too deeply"
    return None


def _content_of(rules: Rules, constraint: Constraint) -> str:
    """The rule for a reply's content. A schema comes as its JSON."""
    match constraint.kind:
        case "json":
            schema = json.loads(constraint.source)
            return Values(rules, schema, document=True).rule((schema,))
        case "regex":
            return matching(Alphabet(rules), constraint.source)
        case "choice":
            return rules.lexeme(*map(literal, constraint.source))
        case "grammar":
            lark = lark_of_gbnf(constraint.source) if is_gbnf(constraint.source) else constraint.source
            return rules.rule(f"%lark {{\n{_whole(lark)}\n}}")


def _whole(lark: str) -> str:
    """Check a caller's grammar.

    Text that is a grammar on its own has no brace to spare, so it cannot close the one that it is nested in.
    """
    literal(lark)
    if found := _NOT_TEXT.search(" ".join(token for token in lark_tokens(lark) if token[0] not in '"/')):
        raise Unsupported(f"special tokens, other grammars and options for sampling are not supported: {found[0]}")
    failed, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark), limits=LIMITS)
    if failed:
        raise Unsupported(one_line(messages[0]))
    return lark
