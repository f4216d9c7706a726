"""A regular expression as a lexeme. It is read and written anew, so none of its text reaches the grammar as syntax.

The syntax is what JavaScript, Python and Rust share. llguidance has no look-around, but it has `&` and `~`: a
look-ahead is a condition on all the text that follows it.
"""

import math
import re
from dataclasses import dataclass
from typing import Literal

from lanewise.core.text.grammars.alphabets import ANY_CHARACTER, Alphabet
from lanewise.core.text.grammars.lark import EMPTY, Unsupported, repeated

_ESCAPE = r"""\\(?:[pPxu]\{[\w=^ -]+\} | [pP]\w | u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w
                 | u[0-9a-fA-F]{4} | U[0-9a-fA-F]{8} | x[0-9a-fA-F]{2} | c[A-Za-z] | .)"""
_MEMBER = rf"\[:\^?[a-z]+:\] | (?:&&|--)\[(?:[^\]\\\n/]|\\.)*\] | {_ESCAPE} | [^\]\\]"
_SYNTAX = re.VERBOSE | re.DOTALL | re.ASCII
_MEMBERS = re.compile(_MEMBER, _SYNTAX)
_TOKEN = re.compile(
    rf"""\[(?:{_MEMBER})*+\] | {_ESCAPE} | \(\?(?:<?[=!] | P?<\w+> | [a-zA-Z]*(?:-[a-zA-Z]+)?[:)] | .?)
       | (?:[*+?] | \{{(?:\d+,?\d*|,\d+)\}})[?+]? | .""",
    _SYNTAX,
)
_COUNT = re.compile(r"(?:([*+?])|\{(\d*)(,?)(\d*)\})([?+]?)", re.ASCII)
_COUNTS = {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}
_CLASSES = {r"\d": "0-9", r"\D": "[^0-9]", r"\w": "0-9A-Za-z_", r"\W": "[^0-9A-Za-z_]", r"\s": r"\s", r"\S": r"\S"}
_CONTROLS = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "0": "\0"}
_ANCHORS: dict[str, "_Node"] = {"^": "^", r"\A": "^", "$": "$", r"\z": "$", r"\Z": "$"}


@dataclass(frozen=True)
class _Text:
    """A part that matches whatever surrounds it, with bounds on its number of characters."""

    expression: str
    least: int = 1
    most: float = 1


@dataclass(frozen=True)
class _Look:
    body: "_Text | _Group"
    negative: bool
    behind: bool


@dataclass(frozen=True)
class _Group:
    """Alternatives that hold an anchor or a look-around."""

    ways: list[list["_Node"]]


_Node = _Text | _Look | _Group | Literal["^", "$"]


def matching(alphabet: Alphabet, regex: str, *, anywhere: bool = False) -> str:
    """The texts that match as a whole, or `anywhere` within them as under a schema's `pattern`."""
    whole, rules = _Reader(alphabet, regex).whole(), alphabet.rules
    after = alphabet.anything if anywhere else EMPTY
    at_start = _followed(alphabet, [whole], after, first=True)
    later = _followed(alphabet, [whole], after, first=False) if anywhere else None
    if later and later == at_start:
        return rules.lexeme(f"{alphabet.anything} {later}")
    return rules.lexeme(at_start or "/[a&&b]/", *([f"{alphabet.character}+ {later}"] if later else []))


def character_class(token: str) -> str:
    """A class in brackets, in the syntax that `Alphabet.one_of` takes."""
    negated = token.startswith("[^")
    members, written = _MEMBERS.findall(token[1 + negated : -1])[::-1], ""
    while members:
        member = members.pop()
        if (named := _named_class(member)) or (len(member) > 1 and member[0] != "\\"):
            written += named or member
            continue
        written += _code(_character(member))
        if len(members) > 1 and members[-1] == "-" and not _named_class(members[-2]):
            members.pop()
            written += f"-{_code(_character(members.pop()))}"
    return f"[{'^' * negated}{written}]" if written else ANY_CHARACTER if negated else "[a&&b]"


def unescaped(text: str) -> str:
    """The text with each escape made the character that it stands for."""
    return re.sub(_ESCAPE, lambda escape: _character(escape[0]), text, flags=_SYNTAX)


def _followed(alphabet: Alphabet, nodes: list[_Node], after: str, *, first: bool) -> str | None:
    """The nodes and then `after`, or None if nothing matches. They are `first` if no text comes before them."""
    rules = alphabet.rules
    if first:
        nodes = _apart_if_empty(alphabet, nodes)
    for index, node in reversed(list(enumerate(nodes))):
        here = first and not any(isinstance(before, _Text | _Group) for before in nodes[:index])
        match node:
            case _Text(expression):
                after = rules.lexeme(f"{expression} {after}")
            case _Group(ways):
                if not (found := [text for way in ways if (text := _followed(alphabet, way, after, first=here))]):
                    return None
                after = rules.lexeme(*found)
            case _Look(behind=True):
                raise Unsupported("a look-behind may see only the text just before it in its own group")
            case _Look(body, negative):
                if seen := _followed(alphabet, [body], alphabet.anything, first=here):
                    after = rules.all_of([after, "~" * negative + seen])
                elif not negative:
                    return None
            case "$":
                after = EMPTY if after in (EMPTY, alphabet.anything) else rules.all_of([after, EMPTY])
            case "^" if not here:
                return None
    return after


def _apart_if_empty(alphabet: Alphabet, nodes: list[_Node]) -> list[_Node]:
    """A `^` still holds after a part that has matched no text, so that case becomes an alternative of its own."""
    at = next((index for index, node in enumerate(nodes) if isinstance(node, _Text | _Group)), len(nodes))
    if not _has_start(nodes[at + 1 :]):
        return nodes
    match nodes[at]:
        case _Text(expression, 0, most) if alphabet.rules.possible(f"{expression} & {EMPTY}"):
            ways: list[list[_Node]] = [[], [_Text(alphabet.rules.all_of([expression, f"~{EMPTY}"]), 1, most)]]
        case _Group() as group:
            ways = group.ways
        case _:
            return nodes
    return [_Group([[*nodes[:at], *way, *nodes[at + 1 :]] for way in ways])]


def _has_start(nodes: list[_Node]) -> bool:
    parts = [node.body if isinstance(node, _Look) else node for node in nodes]
    return any(part == "^" or (isinstance(part, _Group) and any(map(_has_start, part.ways))) for part in parts)


class _Reader:
    def __init__(self, alphabet: Alphabet, regex: str) -> None:
        self._alphabet, self._rules = alphabet, alphabet.rules
        self._tokens = _TOKEN.findall(regex)[::-1]

    def whole(self) -> _Text | _Group:
        return self._group(frozenset(), "")

    def _group(self, flags: frozenset[str], closer: str) -> _Text | _Group:
        ways: list[list[_Node]] = [[]]
        while (token := self._tokens.pop() if self._tokens else "") != closer:
            if token in ("", ")"):
                raise Unsupported(f"its regular expression has an {'unopened' if token else 'unclosed'} group")
            if token == "|":
                ways.append([])
            elif token.startswith("(?") and token.endswith(")"):
                flags = _flags(flags, token)
            elif "x" in flags and (token.isspace() or token == "#"):
                while token == "#" and self._tokens and self._tokens.pop() != "\n":
                    pass
            elif count := _COUNT.fullmatch(token):
                if not ways[-1]:
                    raise Unsupported(f"its regular expression has nothing for {token:.20} to repeat")
                ways[-1][-1] = self._repeated(ways[-1][-1], count)
            else:
                ways[-1].append(self._atom(token, flags))
        ways = [self._settled(self._settled(way, behind=True), behind=False) for way in ways]
        texts = [way[0] for way in ways if len(way) == 1 and isinstance(way[0], _Text)]
        if len(texts) < len(ways):
            return _Group(ways)
        either = self._rules.lexeme(*(text.expression for text in texts))
        return _Text(either, min(text.least for text in texts), max(text.most for text in texts))

    def _atom(self, token: str, flags: frozenset[str]) -> _Node:
        if token in ("(?=", "(?!", "(?<=", "(?<!"):
            return _Look(self._group(flags, ")"), negative="!" in token, behind="<" in token)
        if token == "(" or re.fullmatch(r"\(\?P?<\w+>", token):
            return self._group(flags, ")")
        if token.startswith("(?") and token.endswith(":"):
            return self._group(_flags(flags, token), ")")
        if token.startswith("(?") or token in ("[", "\\", r"\b") or (token in ("^", "$") and "m" in flags):
            raise Unsupported(f"{token:.20} is not closed, or is not supported in a regular expression")
        if token in _ANCHORS:
            return _ANCHORS[token]
        if token == ".":
            characters = ANY_CHARACTER if "s" in flags else r"[^\n]"
        elif token.startswith("["):
            characters = character_class(token)
        elif named := _named_class(token):
            characters = f"[{named}]"
        elif "i" in flags:
            characters = f"[{_code(_character(token))}]"
        else:
            return _Text(self._alphabet.text(_character(token)))
        return _Text(self._alphabet.one_of(characters, "i" * ("i" in flags)))

    def _repeated(self, node: _Node, count: re.Match[str]) -> _Node:
        sign, low, comma, high, manner = count.groups()
        if manner == "+":
            raise Unsupported(f"the possessive quantifier {count[0]:.40} is not supported in a regular expression")
        least, most = _COUNTS[sign] if sign else (_count(low), _count(high or low) if high or not comma else math.inf)
        if least > most:
            raise Unsupported(f"its regular expression has the invalid repetition count {count[0]:.40}")
        if isinstance(node, _Text):
            lexeme = self._rules.lexeme(repeated(node.expression, least, most))
            return _Text(lexeme, node.least * least, node.most and most and node.most * float(most))
        if most != 1:
            raise Unsupported("a repeated group may hold no anchor, and no look-around that sees beyond it")
        return node if least else _Group([[node], []])

    def _settled(self, way: list[_Node], *, behind: bool) -> list[_Node]:
        """With neighbouring texts made one, and with them each look in this direction that sees no further."""
        settled: list[_Node] = []
        run: list[_Text] = []
        for node in way if behind else reversed(way):
            if isinstance(node, _Text):
                run.append(node)
                continue
            text = self._joined(run if behind else run[::-1])
            match node:
                case _Look(_Text() as body, negative) if node.behind == behind and body.most <= text.least:
                    anything = self._alphabet.anything
                    seen = f"({anything} {body.expression})" if behind else f"({body.expression} {anything})"
                    run = [_Text(self._rules.all_of([text.expression, "~" * negative + seen]), text.least, text.most)]
                case _:
                    settled += [text, node] if run else [node]
                    run = []
        if run or not settled:
            settled.append(self._joined(run if behind else run[::-1]))
        return settled if behind else settled[::-1]

    def _joined(self, run: list[_Text]) -> _Text:
        if len(run) == 1:
            return run[0]
        expression = self._rules.lexeme(" ".join(text.expression for text in run) or EMPTY)
        return _Text(expression, sum(text.least for text in run), sum(text.most for text in run))


def _count(digits: str) -> int:
    """Any beyond a billion is as good as that, since no reply is so long."""
    return int(min(float(digits or 0), 1e9))


def _flags(flags: frozenset[str], token: str) -> frozenset[str]:
    on, _, off = token[2:-1].partition("-")
    if unknown := set(on + off) - set("imsux"):
        raise Unsupported(f"the flag {min(unknown)} is not supported in a regular expression")
    return flags.union(on).difference(off)


def _named_class(token: str) -> str | None:
    return token if token[:2] in (r"\p", r"\P") else _CLASSES.get(token)


def _character(token: str) -> str:
    """The one that a token stands for, be it escaped or not."""
    letter, digits = token[1:2], token[2:].strip("{}")
    if not token.startswith("\\") or not (digits or (letter.isascii() and letter.isalnum())):
        return token[-1]
    if letter == "c" and digits:
        return chr(ord(digits) % 32)
    try:
        units = "".join(chr(int(code, 16)) for code in digits.split(r"\u")) if digits else _CONTROLS[letter]
        return units.encode("utf-16", "surrogatepass").decode("utf-16")
    except (KeyError, ValueError, OverflowError):
        raise Unsupported(f"{token:.20} is not supported in a regular expression") from None


def _code(character: str) -> str:
    return rf"\x{{{ord(character):x}}}"
