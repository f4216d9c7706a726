"""Splits a reply into reasoning, content and tool calls as it streams."""

from collections.abc import Sequence
from itertools import groupby

from lanewise.core.text.calls import CallReader
from lanewise.core.text.chat import Chat, Tool
from lanewise.core.text.markup import Calls, Marker, Markup, Opening, Thought
from lanewise.core.text.parts import CallArguments, CallStart, Content, Part, Reasoning
from lanewise.core.text.scanner import Reading, Scanner, Sink, finished

_NO_MARKUP, _IN_CONTENT = Markup(), Opening()


class ReplyParser:
    """Gives the same parts however the text is cut, and holds back only what may still turn out to be markup.

    `tools` are those that may be called: without any, the markup of calls is text. A `guided` reply follows a grammar,
    under which the exact opener of a call always starts one, and nothing else does.
    """

    def __init__(
        self,
        markup: Markup = _NO_MARKUP,
        tools: Sequence[Tool] | Chat = (),
        opening: Opening = _IN_CONTENT,
        guided: bool = False,
    ) -> None:
        tools = tools.callable_tools if isinstance(tools, Chat) else tools
        self._tools, self._guided, self._tail = tools, guided, markup.tail
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._reading = self._reply(markup.thought, markup.calls if tools else None, opening)

    def feed(self, text: str) -> list[Part]:
        self._scanner.add(text)
        next(self._reading, None)
        parts = joined(self._parts)
        self._parts.clear()
        return parts

    def finish(self, *, cut: bool = False) -> list[Part]:
        """What was held back. A reply is `cut` if a limit or a stop string ended it, and not the model."""
        self._scanner.ended = True
        return [part for part in self.feed("") if not (cut and isinstance(part, CallArguments))]

    def _reply(self, thought: Thought | None, form: Calls | None, opening: Opening) -> Reading[None]:
        yield from self._scanner.skip(opening.framing)
        if thought and opening.part != "content":
            undecided = opening.part == "either"
            if not undecided or (yield from self._opens(Marker.of(thought.opener))):
                yield from self._reasoning(Marker.of(thought.closer), None if form and form.alone else form)
        if form and form.alone:
            if not self._guided or (yield from self._starts_with(form.opener)):
                yield from self._calls(form)
            form = None
        yield from self._content(form)

    def _opens(self, opener: Marker) -> Reading[bool]:
        if end := (yield from self._starts_with(opener.tag)):
            self._scanner.take(end)
            yield from self._scanner.skip(opener.after)
        return bool(end)

    def _starts_with(self, literal: str) -> Reading[int]:
        """The offset past a literal that follows any whitespace; 0 if it does not."""
        start = yield from self._scanner.gap()
        return start + len(literal) if (yield from self._scanner.common(literal, start)) == len(literal) else 0

    def _reasoning(self, closer: Marker, form: Calls | None) -> Reading[None]:
        markers = [closer, self._call_marker(form)] if form else [closer]
        while True:
            marker, framing = yield from self._scanner.until(markers, self._sink(Reasoning))
            if marker is closer:
                self._scanner.take(len(closer.tag))
                yield from self._scanner.skip(closer.after)
                return
            if marker is None or form is None or self._guided:
                return
            yield from self._call_in_reasoning(form, markers, framing)

    def _call_in_reasoning(self, form: Calls, markers: list[Marker], framing: str) -> Reading[None]:
        """Reasoning may quote half a call, so a call in it is held back until it has proved whole."""
        scanner, end = self._scanner, Marker.of(form.last_tag)
        head = yield from CallReader(scanner, form, self._tools, self._parts.append).head(form.opener)
        held = [scanner.take(len(form.first_tag))]
        if head:
            marker, gap = yield from scanner.until([end, *markers], held.append)
            held.append(scanner.take(len(end.tag)) if marker is end else "")
            scanner.put_back(gap)
        if head and (parts := self._whole_calls(form, "".join(held))):
            self._parts += parts
            scanner.take((yield from scanner.gap()))
        else:
            self._sink(Reasoning)(framing + "".join(held))

    def _whole_calls(self, form: Calls, text: str) -> list[Part]:
        scanner, parts = Scanner(), list[Part]()
        scanner.add(text)
        scanner.ended = True
        return parts if finished(CallReader(scanner, form, self._tools, parts.append).read()) else []

    def _content(self, form: Calls | None) -> Reading[None]:
        sink, markers = self._sink(Content), [self._call_marker(form)] if form else []
        while True:
            marker, framing = yield from self._scanner.until(markers, sink, self._tail)
            if marker is None or form is None:
                return
            if not (yield from self._calls(form)):
                sink(framing + self._scanner.take(len(marker.tag)))

    def _calls(self, form: Calls) -> Reading[bool]:
        """Whether any call started here."""
        if (yield from CallReader(self._scanner, form, self._tools, self._parts.append).read()) is None:
            return False
        self._scanner.take((yield from self._scanner.gap()))
        return True

    def _call_marker(self, form: Calls) -> Marker:
        return Marker(form.before, form.opener if self._guided else form.first_tag, "")

    def _sink(self, kind: type[Reasoning | Content]) -> Sink:
        return lambda text: self._parts.append(kind(text)) if text else None


def joined(parts: Sequence[Part]) -> list[Part]:
    """With neighbouring texts of one kind made one."""
    result: list[Part] = []
    for kind, run in groupby(parts, type):
        if kind is CallStart:
            result += run
        else:
            result.append(kind("".join(part.text for part in run if not isinstance(part, CallStart))))
    return result
