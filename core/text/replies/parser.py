"""Splits a reply into reasoning, content and tool calls as it streams."""

from collections.abc import Sequence
from itertools import groupby

from lanewise.core.text.chat import Chat
from lanewise.core.text.markup import Calls, Marker, Markup, Opening, Thought
from lanewise.core.text.replies.calls import CallSyntax
from lanewise.core.text.replies.channels import Channels
from lanewise.core.text.replies.parts import CallStart, Content, Part, Reasoning
from lanewise.core.text.replies.prose import Prose, Terms
from lanewise.core.text.replies.scanner import Reading, Scanner, Sink

_NO_MARKUP, _NO_CHAT, _IN_CONTENT = Markup(), Chat([]), Opening()


class ReplyParser:
    """Splits a streaming reply into reasoning, content and calls.

    Gives the same parts however the text is cut, and holds back only what may still turn out to be markup. In a chat
    without tools, the markup of calls is text. A `guided` reply follows a grammar.
    """

    def __init__(
        self, markup: Markup = _NO_MARKUP, chat: Chat = _NO_CHAT, opening: Opening = _IN_CONTENT, guided: bool = False
    ) -> None:
        self._tools, self._terms, self._tail = chat.tools, Terms.of(chat, guided), markup.tail
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._given = 0  # of those
        form = markup.calls if chat.callable_tools or (chat.tools and self._terms.free) else None
        if markup.channels and markup.calls:
            self._reading = Channels(self._scanner, markup.calls, chat, self._terms, self._parts.append).read(opening)
        else:
            self._reading = self._reply(markup.thought, form, opening)

    def feed(self, text: str) -> list[Part]:
        self._scanner.add(text)
        next(self._reading, None)
        parts, self._given = joined(self._parts[self._given :]), len(self._parts)
        return parts

    def finish(self, *, cut: bool = False) -> list[Part]:
        """What was held back. A reply is `cut` if a limit or a stop string ended it, and not the model."""
        self._scanner.end(cut=cut)
        return self.feed("")

    def _reply(self, thought: Thought | None, form: Calls | None, opening: Opening) -> Reading[None]:
        yield from self._scanner.skip(opening.framing)
        tail = self._tail
        if thought and opening.part != "content":
            undecided = opening.part == "either"
            if not undecided or (yield from self._opens(Marker.of(thought.opener))):
                closed = yield from self._reasoning(Marker.of(thought.closer), None if form and form.alone else form)
                if undecided and not closed and not self._scanner.cut:
                    self._answer_with_reasoning()
                if thought.content_tags and (yield from self._opens(Marker.of(thought.content_tags[0]))):
                    tail = thought.content_tags[1] + tail
        yield from self._prose(self._scanner, Content, form, tail)

    def _opens(self, opener: Marker) -> Reading[bool]:
        start = yield from self._scanner.gap()
        if (yield from self._scanner.common(opener.tag, start)) < len(opener.tag):
            return False
        self._scanner.take(start + len(opener.tag))
        yield from self._scanner.skip(opener.after)
        return True

    def _reasoning(self, closer: Marker, form: Calls | None) -> Reading[bool]:
        """Read the reasoning, and return whether the reply goes on after it.

        It has a scanner of its own, so that half a call in it cannot swallow its end.
        """
        inner = Scanner()
        reading = self._prose(inner, Reasoning, form if self._terms.free else None, "")

        def add(text: str) -> None:
            inner.add(text)
            next(reading, None)

        openers = [Marker(form.before, form.opener, "")] if form and self._terms.guided else []
        marker, _ = yield from self._scanner.until([closer, *openers], add)
        inner.end(cut=marker is not None or self._scanner.cut)
        add("")
        if marker is closer:
            self._scanner.take(len(closer.tag))
            yield from self._scanner.skip(closer.after)
        return marker is not None

    def _answer_with_reasoning(self) -> None:
        """The model opened a thought and ended its turn there. Unless it made a call, that is its only answer."""
        texts = [part.text for part in self._parts if isinstance(part, Reasoning)]
        if len(texts) == len(self._parts):
            self._sink(Content)("".join(texts).strip())

    def _prose(self, scanner: Scanner, kind: type[Reasoning | Content], form: Calls | None, tail: str) -> Reading[None]:
        if form is None:
            yield from scanner.until([], self._sink(kind), tail)
        else:
            yield from Prose(CallSyntax(scanner, form, self._tools), self._terms, kind, self._parts.append).read(tail)

    def _sink(self, kind: type[Reasoning | Content]) -> Sink:
        return lambda text: self._parts.append(kind(text)) if text else None


def joined(parts: Sequence[Part]) -> list[Part]:
    """The parts, with neighbouring texts of one kind made one."""
    result: list[Part] = []
    for kind, run in groupby(parts, type):
        if kind is CallStart:
            result += run
        else:
            result.append(kind("".join(part.text for part in run if not isinstance(part, CallStart))))
    return result
