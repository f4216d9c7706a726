"""The grammar of a reply's content, for each kind of constraint."""

import json
import re

from llguidance import LLMatcher

from lanewise.core.text.alphabets import Alphabet
from lanewise.core.text.constraints import Constraint
from lanewise.core.text.gbnf import is_gbnf, lark_of_gbnf
from lanewise.core.text.lark import Rules, Unsupported, literal
from lanewise.core.text.patterns import lark_tokens
from lanewise.core.text.regexes import matching
from lanewise.core.text.trial import LIMITS, one_line
from lanewise.core.text.values import Values

_NOT_TEXT = re.compile(r"<|@|\b(?:stop|max_tokens|temperature) =")


def content_of(rules: Rules, constraint: Constraint) -> str:
    """A schema comes as its JSON."""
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
    """Text that is a grammar on its own has no brace to spare, so it cannot close the one that it is nested in."""
    literal(lark)
    if found := _NOT_TEXT.search(" ".join(token for token in lark_tokens(lark) if token[0] not in '"/')):
        raise Unsupported(f"special tokens, other grammars and options for sampling are not supported: {found[0]}")
    failed, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark), limits=LIMITS)
    if failed:
        raise Unsupported(one_line(messages[0]))
    return lark
