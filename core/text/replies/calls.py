"""Recognises the markup of tool calls: as a family's form has it, and as models write it when they slip."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import lru_cache

from lanewise.core.text.chat import Tool
from lanewise.core.text.markup import FUNCTION_TAGS, ID, Calls, Marker, between_placeholders
from lanewise.core.text.replies.scanner import Reading, Scanner

LONGEST_NAME = 256  # of a tool or an argument
QUOTES = ('"', "'")
FENCE = "```"

_LONGEST_CLOSER = 64
_MOST_REPEATS = 4  # of tags that wrap a call, and of members before its arguments

# What models have learnt elsewhere, and fall back on in any family.
_OTHER_FORMS = (
    FUNCTION_TAGS,
    Calls('<function name="{name}">{arguments}</function>', '<parameter name="{key}">\n{value}\n</parameter>\n'),
    Calls('<invoke name="{name}">{arguments}</invoke>'),
    Calls("<tool_call>{name}{arguments}</tool_call>", "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"),
)
_NAME_KEYS = ("name", "function", "tool", "tool_name")
_ARGUMENTS_KEYS = ("arguments", "parameters", "args", "params", "input")
_OTHER_KEYS = ("type", "id")

_PLAIN = re.compile(r"[^\W\d][\w.:-]*")  # a name that need not be declared
_WORD_END = re.compile(r'[\s<>"\\{]')
_TAG_END = re.compile(r"[<>\n]")
_ID_END = re.compile(r"[^\w-]")


@dataclass(frozen=True)
class Head:
    """The start of a call, up to its arguments."""

    name: str  # empty if the arguments come first
    end: int
    wrapped: bool  # in the tag that opens calls
    in_json: bool
    flat: bool = False  # the arguments stand beside the name, in the same object
    fenced: bool = False  # within its tags, it stands in a block of code


@dataclass(frozen=True)
class Argument:
    """One way to write a tagged argument."""

    opener: str
    middle: Marker
    closer: Marker
    is_string: bool | None  # if its tag tells
    call_closers: tuple[str, ...]


@dataclass(frozen=True)
class Key:
    """The start of a tagged argument."""

    name: str
    end: int
    form: Argument
    mended: bool = False  # what follows its name is damaged


@dataclass(frozen=True)
class Closer:
    """A closing tag."""

    tag: str  # empty if it is misspelt
    end: int


class CallSyntax:
    """Recognises the pieces of a call's markup.

    Its methods look ahead from an offset, by a bounded distance, and take nothing.
    """

    def __init__(self, scanner: Scanner, form: Calls, tools: Sequence[Tool]) -> None:
        self.scanner, self.form = scanner, form
        self.tools = {tool.name: tool for tool in tools}
        forms = (form, *_OTHER_FORMS)
        self._wrappers = _unique(*(tag for each in forms for tag in each.wrappers))
        self._heads = list(dict.fromkeys((each.head, between_placeholders(each.call)[1]) for each in forms))
        tags = [before.split()[0] for before, _ in self._heads if before and before[0] not in "[{"]
        self._openers = _unique(*self._wrappers, *tags)
        self._arguments = list(dict.fromkeys(argument for each in forms for argument in _arguments_of(each)))
        self.call_closers = _unique(*(tag for each in forms for tag in each.closers))
        self.last_closers = (*form.closers[-1:], FUNCTION_TAGS.closers[-1])
        self._closers = _unique(*self.call_closers, *(argument.closer.tag for argument in self._arguments))
        self._unslashed = [tag.replace("</", "<") for tag in self._closers if tag.startswith("</")]
        self.initials = "".join(_unique(*(tag[0] for tag in (form.first_tag, *self._closers) if tag[0] != "{")))

    @property
    def starts(self) -> tuple[str, ...]:
        """Texts with which a call may start."""
        names = [name[:3] for name in self.tools] if self.form.argument and not self.form.head else []
        return _unique(*self._openers, *names, *"{" * (not self.form.alone))

    def head(self, offset: int = 0) -> Reading[Head | None]:
        wrapped = False
        for _ in range(_MOST_REPEATS):
            if not (wrapper := (yield from self.scanner.first_of(self._wrappers, offset))):
                break
            offset, wrapped = wrapper[1], True
        for before, after in self._heads:
            if head := (yield from self._named(before, after, offset, wrapped)):
                return head
        if wrapped and (fence := (yield from self.scanner.first_of((f"{FENCE}json", FENCE), offset))):
            head = yield from self._json_head(fence[1], wrapped)
            return head and replace(head, fenced=True)
        return (yield from self._json_head(offset, wrapped))

    def key(self, offset: int = 0) -> Reading[Key | None]:
        """The start of a tagged argument, up to its value."""
        scanner, damaged = self.scanner, None
        for form in self._arguments:
            if not (opener := (yield from scanner.first_of([form.opener], offset))):
                continue
            start = yield from scanner.gap(opener[1])
            stops = re.compile(rf"[{re.escape(form.middle.tag[0])}\n]")
            word = yield from scanner.ahead(stops, start, LONGEST_NAME + 2)
            if (end := (yield from scanner.match(form.middle.tag, start + len(word)))) is not None:
                return Key(_unquoted(word.strip()), end, form)
            if not damaged and _PLAIN.fullmatch(word.strip()):
                damaged = word.strip(), start + len(word), form
        return (yield from self._mended_key(*damaged)) if damaged else None

    def key_begins(self) -> Reading[bool]:
        """Whether a tagged argument starts here, or as much of one as the reply holds."""
        for form in self._arguments:
            if (yield from self.scanner.match(form.opener, or_end=True)) is not None:
                return True
        return False

    def closer(self, offset: int = 0, names: Sequence[str] = ()) -> Reading[Closer | None]:
        """A tag that closes an argument or a call. A misspelt one resembles such a tag, or is one of the `names`."""
        scanner = self.scanner
        if found := (yield from scanner.first_of(self._closers, offset)):
            return Closer(*found)
        if found := (yield from scanner.first_of(self._unslashed, offset)):
            opens = found[0] in self._wrappers and not (yield from scanner.done(found[1]))
            return None if opens else Closer("", found[1])
        if not (found := (yield from scanner.first_of(("</", "<\\"), offset))):
            return None
        word = yield from scanner.ahead(_TAG_END, found[1], _LONGEST_CLOSER)
        after = yield from scanner.peek(end := found[1] + len(word))
        begun = not after and any(tag.startswith(f"</{word}") for tag in self._closers)
        if begun or word in names or _resembles(word, self._closers):
            return Closer("", end + (after == ">"))
        return None

    def member(self, offset: int = 0) -> Reading[tuple[str, int] | None]:
        """A short key in JSON, and the offset past its colon."""
        if (key := (yield from self._short_string(offset))) and (end := (yield from self.scanner.match(":", key[1]))):
            return key[0], end
        return None

    def labels(self, offset: int = 0) -> Reading[tuple[str, int]]:
        """Members of a call in JSON other than its arguments. Returns the name among them, and the offset past them."""
        name = ""
        for _ in range(_MOST_REPEATS):
            start = (yield from self.scanner.match(",", offset)) or offset
            if not (member := (yield from self.member(start))) or member[0] not in (*_NAME_KEYS, *_OTHER_KEYS):
                break
            if member[0] == "function" and (inner := (yield from self.scanner.match("{", member[1]))):
                offset = inner
            elif (value := (yield from self._short_string(member[1]))) and not (name and member[0] in _NAME_KEYS):
                name, offset = value[0] if member[0] in _NAME_KEYS else name, value[1]
            else:
                break
        return name if self._is_name(name) else "", offset

    def _named(self, before: str, after: str, offset: int, wrapped: bool) -> Reading[Head | None]:
        """A head that has the name between two literals."""
        scanner, own = self.scanner, before == self.form.head
        if (opened := (yield from scanner.match(before, offset))) is None or not (before or wrapped or own):
            return None
        start = yield from scanner.gap(opened)
        start += (quoted := before.endswith("=") and (yield from scanner.peek(start)) in QUOTES)
        name = yield from scanner.ahead(_WORD_END, start, LONGEST_NAME + 1)
        if name not in self.tools:
            if not (plain := _PLAIN.match(name)):
                return None
            name = plain[0]
        if not before and name not in self.tools and not (own and wrapped and start == opened):
            return None
        body = yield from self._past(after, end := start + len(name) + quoted)
        if (yield from self.key(body or end)):
            body = body or end
        elif body is None or not (yield from self._follows(name, body) if before or wrapped else self._seals(body)):
            return None
        in_json = before.startswith(("{", "["))
        return Head(name, body, wrapped or (own and not in_json and not self.form.wrappers), in_json)

    def _seals(self, offset: int) -> Reading[bool]:
        return bool((yield from self.scanner.first_of(self.last_closers, offset)))

    def _follows(self, name: str, offset: int) -> Reading[bool]:
        """Whether arguments in JSON come next, or the end of a call that has none."""
        scanner = self.scanner
        objects = ("{",) if self.form.quote else ('{"', "{'", "{}")
        if (yield from scanner.first_of(objects, offset)) or (yield from self.closer(offset)):
            return True
        if name not in self.tools or self.tools[name].parameters.get("required"):
            return False
        return (yield from scanner.done(offset)) or bool((yield from scanner.first_of(self._openers, offset)))

    def _past(self, literal: str, offset: int) -> Reading[int | None]:
        """The offset past a literal that may hold an id."""
        first, has_id, rest = literal.partition(ID)
        if (end := (yield from self.scanner.match(first, offset))) is None or not has_id:
            return end
        made_up = yield from self.scanner.ahead(_ID_END, end, LONGEST_NAME)
        return (yield from self.scanner.match(rest, end + len(made_up)))

    def _json_head(self, offset: int, wrapped: bool) -> Reading[Head | None]:
        scanner = self.scanner
        if not (brace := (yield from scanner.first_of(("[{", "{{", "{"), offset))):
            return None
        name, end = yield from self.labels(brace[1])
        start = (yield from scanner.match(",", end)) or end
        if not (member := (yield from self.member(start))):
            closed = yield from scanner.match("}", start)
            marked = closed and (wrapped or (yield from self._seals(closed)))
            return Head(name, start, wrapped, in_json=True, flat=True) if name and marked else None
        properties = self.tools[name].parameters.get("properties") if name in self.tools else None
        flat = wrapped and isinstance(properties, dict) and member[0] in properties
        if member[0] in _ARGUMENTS_KEYS and not (flat and not (yield from scanner.match("{", member[1]))):
            if (yield from scanner.ends(member[1])) or not (name or member[0] in _ARGUMENTS_KEYS[:2]):
                return None
            return Head(name, member[1], wrapped, in_json=True)
        return Head(name, start, wrapped, in_json=True, flat=True) if flat else None

    def _mended_key(self, name: str, offset: int, form: Argument) -> Reading[Key | None]:
        scanner, middle = self.scanner, form.middle.tag
        form = replace(form, is_string=None)
        if not middle.startswith("<"):  # the rest of the opening tag
            rest = yield from scanner.ahead(_TAG_END, offset, _LONGEST_CLOSER)
            after = yield from scanner.peek(end := offset + len(rest))
            return Key(name, end + (after == ">"), form, mended=True) if after in (">", "\n") else None
        end = offset
        for _ in range(_MOST_REPEATS):
            if value := (yield from scanner.match(middle[middle.rindex("<") :], end)):
                return Key(name, value, form, mended=True)
            if not (slash := (yield from scanner.match("</", end))):
                break
            word = yield from scanner.ahead(_TAG_END, slash, _LONGEST_CLOSER)
            if not _resembles(word, (middle[: middle.index(">")],)):
                break
            end = slash + len(word) + (yield from scanner.common(">", slash + len(word)))
        if end == offset or (yield from scanner.ends(end)):
            return None
        return Key(name, end + (yield from scanner.common("\n" * ("\n" in middle), end)), form, mended=True)

    def _short_string(self, offset: int) -> Reading[tuple[str, int] | None]:
        if not (quote := (yield from self.scanner.first_of(QUOTES, offset))):
            return None
        text = yield from self.scanner.ahead(re.compile(rf"[{quote[0]}\n]"), quote[1], LONGEST_NAME + 1)
        end = quote[1] + len(text)
        return (text, end + 1) if (yield from self.scanner.peek(end)) == quote[0] else None

    def _is_name(self, name: str) -> bool:
        return name in self.tools or bool(_PLAIN.fullmatch(name))


def _arguments_of(form: Calls) -> list[Argument]:
    spelt = [(form.argument, True if form.json_argument else None), (form.json_argument, False)]
    parts = [(between_placeholders(text), is_string) for text, is_string in spelt if text]
    return [
        Argument(start.strip(), Marker.of(middle), Marker.of(end), is_string, form.closers)
        for (start, middle, end), is_string in parts
    ]


@lru_cache(maxsize=1024)
def _resembles(word: str, tags: tuple[str, ...]) -> bool:
    """Whether the word in a closing tag is near enough to that of one of these tags."""
    found = _letters(word.partition("=")[0].removesuffix(" name"))
    return len(found) > 2 and any(
        known.startswith(found) or known.endswith(found) or SequenceMatcher(None, found, known).ratio() >= 0.75
        for known in map(_letters, tags)
    )


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, text.lower()))


def _unquoted(word: str) -> str:
    return word[1:-1] if len(word) > 2 and word[0] == word[-1] and word[0] in QUOTES else word


def _unique(*texts: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
