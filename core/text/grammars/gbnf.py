"""A grammar in GBNF, the EBNF of llama.cpp and XGrammar, as one in Lark.

GBNF has no lexer, and llguidance's is greedy: with `[a-z]+` as a lexeme, `word "ing"` would never end. So a grammar
without recursion becomes one lexeme, and in any other each character is one.
"""

import re
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from lanewise.core.text.grammars.lark import EMPTY, Unsupported, literal
from lanewise.core.text.grammars.regexes import character_class, unescaped

_TOKEN = re.compile(
    r"""\s+ | \#[^\n]* | (::= | [\w-]+ | "(?:\\.|[^"\\])*+" | '(?:\\.|[^'\\])*+'
                        | \[(?:\\.|[^\]\\])*+\] | \{[\d,\s]+\} | .)""",
    re.VERBOSE | re.DOTALL,
)
_NAME = re.compile(r"[\w-]+")


def is_gbnf(text: str) -> bool:
    return _tokens(text)[1:2] == ["::="]


def lark_of_gbnf(text: str) -> str:
    bodies = _bodies(_tokens(text))
    used = {name: [token for token in body if _NAME.fullmatch(token)] for name, body in bodies.items()}
    for name in ["root", *(name for names in used.values() for name in names)]:
        if name not in bodies:
            raise Unsupported(f"the rule {name:.40} is not defined")
    try:
        TopologicalSorter(used).prepare()
        recursive = False
    except CycleError:
        recursive = True
    names = {name: f"{'g' if recursive else 'G'}{index}" for index, name in enumerate(bodies)}
    lines = [f"start: {names['root']}"]
    for name, body in bodies.items():
        written = [
            f"{EMPTY * (before in '(|' and token in ('|', ')', ''))} {names.get(token) or _written(token, recursive)}"
            for before, token in pairwise(["(", *body, ""])
        ]
        lines.append(f"{names[name]}:{''.join(written)}")
    return "\n".join(lines)


def _tokens(text: str) -> list[str]:
    return list(filter(None, _TOKEN.findall(text)))


def _bodies(tokens: list[str]) -> dict[str, list[str]]:
    """Each rule's tokens, by its name. A rule goes on until the next one starts."""
    starts = [at - 1 for at, token in enumerate(tokens) if token == "::="]
    bodies = {}
    for start, end in pairwise([*starts, len(tokens)]):
        if (name := tokens[start]) in bodies or not _NAME.fullmatch(name):
            raise Unsupported(f"{name!r:.40} is defined twice, or is no name for a rule")
        bodies[name] = tokens[start + 2 : end]
    return bodies


def _written(token: str, recursive: bool) -> str:
    if token == ".":
        return "/(?s:.)/"
    if token in ("", "(", ")", "|", "*", "+", "?"):
        return token
    if len(token) == 1:
        raise Unsupported(f"{token!r} is not closed, or is not supported where it stands")
    if token.startswith("{"):
        return "".join(token.split())
    if token.startswith("["):
        return f"/{character_class(token)}/"
    text = unescaped(token[1:-1])
    return f"({' '.join(map(literal, text))})" if recursive and text else literal(text)
