"""Finds the tool calls in reasoning or content, and tells them from text that only talks about calls."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from lanewise.core.text.chat import Chat
from lanewise.core.text.markup import Marker
from lanewise.core.text.replies.call_reader import CallReader, Outcome
from lanewise.core.text.replies.call_writer import Proof
from lanewise.core.text.replies.calls import CallSyntax, Head
from lanewise.core.text.replies.parts import CallArguments, Content, Part, Reasoning
from lanewise.core.text.replies.quotes import Quotes
from lanewise.core.text.replies.scanner import Reading

_PAST_BLANKS = re.compile(r"[^ \t]")
_MOST_BLANKS = 64


@dataclass
class Terms:
    """What a chat allows of calls. A sloppy call slips past a grammar, so the parser must hold it to them."""

    guided: bool  # by a grammar, under which the exact opener always starts a call
    free: bool  # the content may be any text, and so may hold a sloppy call
    single: bool
    spent: bool  # no more calls are allowed: those that come are dropped

    @classmethod
    def of(cls, chat: Chat, guided: bool) -> "Terms":
        tools = chat.callable_tools
        for_tools = not tools or not chat.parallel_calls or any(tool.strict for tool in tools)
        free = not guided or (for_tools and chat.schema is None and not chat.must_call)
        return cls(guided, free, single=not chat.parallel_calls, spent=not tools)


class Prose:
    """Reads reasoning or content, and the calls within it.

    A call whose start leaves no doubt is passed on as it comes. Any other is held back until its end has decided.
    """

    def __init__(
        self, syntax: CallSyntax, terms: Terms, kind: type[Reasoning | Content], emit: Callable[[Part], object]
    ) -> None:
        self._syntax, self._scanner, self._form = syntax, syntax.scanner, syntax.form
        self._terms, self._kind, self._emit = terms, kind, emit
        self._quotes = Quotes()
        self._blank = True  # nothing but whitespace and calls so far
        self._last = ""  # character of the text since the last call

    def read(self, tail: str) -> Reading[None]:
        """Read to the end of the text. `tail` is the whitespace before the end of a turn."""
        scanner, form = self._scanner, self._form
        starts = self._syntax.starts if self._terms.free else () if form.alone else (form.first_tag,)
        markers = [Marker(form.before, start, "") for start in starts]
        if (yield from scanner.first_of(("{", "["))):
            yield from self._calls("")
        while True:
            marker, framing = yield from scanner.until(markers, self._say, tail)
            if marker is None:
                return
            if not (yield from self._calls(framing)):
                self._say(framing + scanner.take(1))

    def _calls(self, framing: str) -> Reading[bool]:
        """Take the calls that start here, or text that has proved to be none. False if nothing was taken."""
        scanner, form = self._scanner, self._form
        if not (head := (yield from self._syntax.head())):
            return False
        opener = (yield from scanner.common(form.opener, (yield from scanner.gap()))) == len(form.opener)
        if self._terms.guided and opener and head.name in self._syntax.tools and (self._blank or not form.alone):
            yield from self._stream(head, enforced=True)
            return True
        if not self._terms.free:
            return False
        if (quote := self._quotes.closer(after_line="\n" in framing)) and (yield from self._quoted(quote, framing)):
            return True
        starts_line = self._quotes.at_line_start or "\n" in framing
        plain = (head.wrapped or (form.alone and self._blank)) if head.in_json else (opener or starts_line)
        in_sentence = not starts_line and self._last == " "
        if plain and not in_sentence and self._kind is Content and self._needs_no_check(head.name):
            yield from self._stream(head, enforced=False)
        else:
            yield from self._try(head, framing, starts_line, in_sentence=in_sentence)
        return True

    def _stream(self, first: Head, *, enforced: bool) -> Reading[None]:
        """Calls in a row, as they come."""
        head: Head | None = first
        while head and (head.name in self._syntax.tools if enforced else self._needs_no_check(head.name)):
            exact = enforced and not (self._terms.free and self._needs_no_check(head.name))
            outcome = yield from CallReader(self._syntax, head, self._emit_call, exact).read()
            self._terms.spent |= self._terms.single and (outcome.mended or not enforced)
            yield from self._after_call()
            if not outcome.whole or (enforced and outcome.sealed):
                return
            head = yield from self._syntax.head()
        if head and self._terms.free:
            yield from self._try(head, "", starts_line=True, marked=True)

    def _try(
        self, first: Head, framing: str, starts_line: bool, marked: bool = False, in_sentence: bool = False
    ) -> Reading[None]:
        """Calls in a row that may be only talk. They count if the turn ends with them, or one of them is beyond doubt.

        They are `marked` once any tag has said that they are calls. One `in_sentence` is talk if its line goes on.
        """
        scanner, start, calls = self._scanner, self._scanner.position, list[list[Part]]()
        own_opener = (yield from scanner.match(self._form.opener)) is not None
        head: Head | None = first
        while head:
            calls.append([])
            outcome = yield from CallReader(self._syntax, head, calls[-1].append).read()
            marked = marked or head.wrapped or outcome.closed
            tagless = head.in_json or not self._form.closers
            unclosed = head.wrapped and not outcome.mended and (yield from scanner.done())
            finished = outcome.whole and (outcome.closed or tagless or unclosed)
            if not (finished and (marked or self._is_bare_call(outcome.name)) and self._suits(outcome, calls[-1])):
                break
            # Reasoning drafts calls, so there one must be well formed to count whatever follows it.
            fitting = own_opener and not outcome.mended if self._kind is Reasoning else head.wrapped or starts_line
            fitting = fitting and (not in_sentence or (yield from self._line_ends()))
            if (fitting and outcome.sealed and outcome.name in self._syntax.tools) or (yield from scanner.done()):
                for call in calls:
                    for part in call:
                        self._emit_call(part)
                    self._terms.spent |= self._terms.single
                yield from self._after_call()
                return
            head = yield from self._syntax.head()
        if scanner.may_rewind:
            scanner.rewind(start + first.end)
        self._say(framing + scanner.since(start))

    def _line_ends(self) -> Reading[bool]:
        blanks = yield from self._scanner.ahead(_PAST_BLANKS, 0, _MOST_BLANKS)
        return (yield from self._scanner.peek(len(blanks))) in ("", "\n")

    def _quoted(self, quote: str, framing: str) -> Reading[bool]:
        """Take the rest of a quote as text. One that the turn leaves open was a slip, and quotes nothing."""
        scanner, start = self._scanner, self._scanner.position
        closed, _ = yield from scanner.until([Marker("", quote, "")], lambda text: None)
        if closed or scanner.cut or not scanner.may_rewind:
            self._say(framing + scanner.since(start))
            return True
        scanner.rewind(start)
        return False

    def _needs_no_check(self, name: str) -> bool:
        return name in self._syntax.tools and (self._terms.spent or not self._syntax.tools[name].strict)

    def _suits(self, outcome: Outcome, parts: list[Part]) -> bool:
        """Whether a call may stand. One to a strict tool must suit its schema."""
        if outcome.name not in self._syntax.tools or self._needs_no_check(outcome.name):
            return True
        arguments = "".join(part.text for part in parts if isinstance(part, CallArguments))
        return Proof(self._syntax.tools[outcome.name].enforced).holds(arguments)

    def _is_bare_call(self, name: str) -> bool:
        """Whether JSON without any tag is a call, if it is the whole reply. An answer may well name an Ada."""
        known = name.lower() in map(str.lower, self._syntax.tools)
        return self._blank and (known or (self._form.alone and not name.istitle()))

    def _after_call(self) -> Reading[None]:
        self._scanner.take((yield from self._scanner.gap()))
        self._quotes, self._last = Quotes(), ""

    def _emit_call(self, part: Part) -> None:
        if not self._terms.spent:
            self._emit(part)

    def _say(self, text: str) -> None:
        if text:
            if not self._last and not self._blank:  # calls have come between two texts, and taken the gap
                self._emit(self._kind("\n\n"))
            self._last = text[-1]
            self._quotes.add(text)
            self._blank &= text.isspace()
            self._emit(self._kind(text))
