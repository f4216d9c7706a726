"""A tool's grammar, in Lark or as a regular expression, as the `pattern` of a string.

A pattern fits any markup: it can be cut off at a closing tag, or escaped as JSON. A grammar that was nested in the
reply's could do neither, and its greedy last terminal would swallow the tag that ends the call.
"""

import json
import re
from functools import lru_cache

from llguidance import LLMatcher

from lanewise.core.text.capped import Overrun, run_capped
from lanewise.core.text.grammars.lark import Unsupported

MAX_PATTERN = 1 << 16  # characters, of a definition and of what its rules expand to

_TOKEN = re.compile(
    r"""(?P<blank>[ \t\r]+|(?://|\#)[^\n]*)
      | "(?:\\.|[^"\\\n])*+(?:"(?:i\b)?)?  # one that is not closed is a token too, or the search would be quadratic
      | /(?:\\.|[^/\\])*+(?:/[imsux]*)?
      | %?[A-Za-z_](?:\w|-(?!>))* | [0-9]+ | -> | \.\. | .""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_NAME = re.compile(r"[A-Za-z_][\w-]*")
_REGEX = re.compile(r"/((?:\\.|[^/\\])++)/([imsux]*)", re.DOTALL)
_AFTER_SEQUENCE = ("|", ")", "]", "->", "\n")

_EXPONENT = "[eE][+-]?[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:[0-9]+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_COMMON = {  # the terminals of `%import common`
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}


@lru_cache(maxsize=64)
def pattern_of(syntax: str, definition: str) -> str:
    """The regular expression that a custom tool's grammar stands for.

    Raises `Unsupported` for a definition that is wrong, or that no regular expression can stand for.
    """
    if len(definition) > MAX_PATTERN:
        raise Unsupported(f"it has more than {MAX_PATTERN:,} characters")
    if re.search(r"[\ud800-\udfff]", definition):
        raise Unsupported("it holds half a surrogate pair")
    try:
        return run_capped(write_pattern, syntax, definition)
    except Overrun as error:
        raise Unsupported(str(error)) from None


def write_pattern(syntax: str, definition: str) -> str:
    """The part of `pattern_of` that runs in a capped process."""
    if syntax == "regex":
        _check(LLMatcher.grammar_from_regex(definition))
        return f"^{_group(definition)}$"
    return f"^{_Lark(definition).start()}$"


def lark_tokens(definition: str) -> list[str]:
    return [found[0] for found in _TOKEN.finditer(definition) if not found["blank"]]


class _Lark:
    """Writes out each rule in the place where it is used. Every method that returns a pattern returns one group."""

    def __init__(self, definition: str) -> None:
        self._bodies: dict[str, list[str]] = {}  # last token first
        self._patterns: dict[str, str | None] = {}  # None while a rule is being written out
        self._regexes: set[str] = set()
        self._ignored = ""  # what may follow any terminal in a rule
        ignored: list[str] = []
        for statement in _statements(definition):
            if statement[0] == "%ignore":
                ignored += ["|", *statement[1:]]
            else:
                self._declare(statement)
        if ignored:
            self._ignored = self._whole(["\n", *reversed(ignored[1:])], in_rule=False) + "*"

    def start(self) -> str:
        pattern = f"(?:{self._ignored}{self._named('start')})"
        if self._regexes:
            _check(f"start: {' | '.join(sorted(self._regexes))}")
        return pattern

    def _declare(self, statement: list[str]) -> None:
        match statement:
            case ["%import", "common", ".", name]:
                self._import(name, name)
            case ["%import", "common", ".", name, "->", alias]:
                self._import(name, alias)
            case ["%import", "common", "(", *names, ")"]:
                for name in names[::2]:
                    self._import(name, name)
            case [name, ":", *body] | ["?" | "!", name, ":", *body] if _NAME.fullmatch(name):
                if name in self._bodies:
                    raise Unsupported(f"{name:.40} is defined twice")
                self._bodies[name] = ["\n", *reversed(body)]
            case _:
                raise Unsupported(f"this is no plain rule, %ignore or %import from common: {' '.join(statement)!r:.60}")

    def _import(self, name: str, alias: str) -> None:
        if name not in _COMMON:
            raise Unsupported(f"common has no terminal {name:.40}")
        self._patterns[alias] = f"(?:{_COMMON[name]})"

    def _named(self, name: str) -> str:
        if name not in self._patterns:
            if name not in self._bodies:
                raise Unsupported(f"{name:.40} is not defined")
            self._patterns[name] = None
            self._patterns[name] = self._whole(self._bodies[name], in_rule=not name.isupper())
        if (pattern := self._patterns[name]) is None:
            raise Unsupported(f"the rule {name:.40} is recursive; repeat with * or + instead")
        return pattern

    def _whole(self, tokens: list[str], in_rule: bool, closer: str = "\n") -> str:
        """The alternatives up to a closer, which is taken too."""
        pattern = ""
        while True:
            while tokens[-1] not in _AFTER_SEQUENCE:
                pattern += _repeated(self._atom(tokens, in_rule), tokens)
                if len(pattern) > MAX_PATTERN:
                    raise Unsupported(f"its rules expand to more than {MAX_PATTERN:,} characters")
            if tokens[-1] == "->" and _NAME.fullmatch(tokens[-2]):  # an alias only names a node of the parse tree
                del tokens[-2:]
            if (token := tokens.pop()) == closer:
                return f"(?:{pattern})"
            if token != "|":
                raise _unexpected(token)
            pattern += "|"

    def _atom(self, tokens: list[str], in_rule: bool) -> str:
        token = tokens.pop()
        if token == "(":
            return self._whole(tokens, in_rule, ")")
        if token == "[":
            return f"(?:{self._whole(tokens, in_rule, ']')}?)"
        if _NAME.fullmatch(token):
            if not token.isupper():
                return self._named(token)
            terminal = self._named(token)
        elif regex := _REGEX.fullmatch(token):
            self._regexes.add(token)
            terminal = _group(*regex.groups())
        elif tokens[-1] == "..":
            tokens.pop()
            first, last = _text(token), _text(tokens.pop())
            if len(first) != 1 or len(last) != 1:
                raise Unsupported("a range must be from one character to another")
            terminal = f"[{_escaped(first)}-{_escaped(last)}]"
        else:
            terminal = f"(?{'i' * token.endswith('i')}:{_escaped(_text(token.removesuffix('i')))})"
        return f"(?:{terminal}{self._ignored})" if in_rule and self._ignored else terminal


def _statements(definition: str) -> list[list[str]]:
    """A definition's statements, as lists of tokens.

    A statement ends with its line, unless a bracket is open or the next line starts with a bar.
    """
    statements: list[list[str]] = []
    depth, ended = 0, True
    for token in lark_tokens(definition):
        if token == "\n":
            ended = not depth
            continue
        if not statements or (ended and token != "|"):
            statements.append([])
        statements[-1].append(token)
        depth, ended = depth + (token in ("(", "[")) - (token in (")", "]")), False
    return statements


def _repeated(atom: str, tokens: list[str]) -> str:
    if tokens[-1] in ("?", "*", "+"):
        return atom + tokens.pop()
    for length in range(5, 1, -1) if tokens[-1] in ("~", "{") else ():
        if count := re.fullmatch(r"~(\d+(?:\.\.\d+)?)|\{(\d+|\d*,\d*)\}", "".join(tokens[: -length - 1 : -1])):
            del tokens[-length:]
            bounds = (count[1] or count[2]).replace("..", ",")
            return f"{atom}{{{'0' * bounds.startswith(',')}{bounds}}}"
    return atom


def _check(grammar: str) -> None:
    """Refuse a regular expression that does not compile.

    Regular expressions are checked apart from the pattern, so that none can close a group that is not its own.
    """
    if fault := LLMatcher.validate_grammar(grammar):
        cause = re.split(r"\(in regex\): |\nerror: ", fault)[-1].partition("\n")[0]
        source = re.search(r'invalid regex (".*?") \(', fault)
        raise Unsupported(f"the regular expression {source[1] if source else 'given':.60} is wrong: {cause:.200}")


def _group(source: str, flags: str = "") -> str:
    """A regular expression as one group, without its anchors, which would mean the ends of the whole text."""
    if re.search(r"(?<!\\)(?:\\\\)*\$\Z", source):
        source = source[:-1]
    return f"(?{flags}:{source.removeprefix('^')})"


def _text(token: str) -> str:
    if not token.startswith('"'):
        raise _unexpected(token)
    spelt = re.sub(r"\\x([0-9a-fA-F]{2})|\\.", lambda found: rf"\u00{found[1]}" if found[1] else found[0], token)
    try:
        return str(json.loads(spelt, strict=False).encode().decode())  # which half a surrogate pair fails
    except ValueError:
        raise Unsupported(f"the string {token!r:.60} is not closed, or has a wrong escape") from None


def _escaped(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", lambda found: rf"\x{{{ord(found[0]):x}}}", text)


def _unexpected(token: str) -> Unsupported:
    return Unsupported("a rule ends too soon" if token == "\n" else f"{token!r:.40} is not supported where it stands")
