"""Calls written piece by piece in any form, and the ways in which models damage them."""

import json
import re
from dataclasses import replace

from lanewise.core.text.chat import Chat, Tool
from lanewise.core.text.markup import FUNCTION_TAGS, ID, JSON_IN_TAGS, THINK, Calls, Markup, Opening
from lanewise.core.text.replies.parser import ReplyParser, joined
from lanewise.families.deepseek4 import chat as deepseek4
from lanewise.families.laguna import chat as laguna
from lanewise.families.llama import chat as llama
from lanewise.families.ricursive import chat as ricursive

_NAMED = '{"name": "{name}", "arguments": {arguments}'
MARKUPS = {
    "tagged": Markup(THINK, FUNCTION_TAGS),
    "laguna": laguna.markup("</arg_key>"),
    "laguna-xs": laguna.markup(""),
    "deepseek4": deepseek4.markup(""),
    "json": Markup(THINK, JSON_IN_TAGS),
    "ricursive": ricursive.markup(""),
    "bare": llama.markup('"parameters": <|start_header_id|>'),
    "list": Markup(THINK, Calls(_NAMED + "}", block="<|tool_call|>[{calls}]", between=", ")),
    "list-with-ids": Markup(THINK, Calls(_NAMED + ', "id": "{id}"}', block="[TOOL_CALLS][{calls}]", between=", ")),
    "unclosed": Markup(THINK, Calls("[TOOL_CALLS]{name}[ARGS]{arguments}")),
    "unclosed-with-ids": Markup(THINK, Calls("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}")),
    "function": Markup(THINK, Calls("<function={name}>{arguments}</function>")),
}
TAGGED_FORMS = [name for name, markup in MARKUPS.items() if markup.calls.argument]


def _tool(name, **properties):
    return Tool(name, parameters={"type": "object", "properties": properties, "required": list(properties)[:1]})


TEXT = {"type": "string"}
TOOLS = [
    _tool("save_file", path=TEXT, text=TEXT, lines={"type": "array", "items": {"type": "integer"}}),
    _tool("shell", command=TEXT, timeout={"type": "integer"}),
    _tool("clock"),
]
CHAT = Chat([], tools=TOOLS)
VALUES = [
    "notes.txt",
    "a < b && c > d",
    'say "é😀"\\n',
    "one\n\n  two",
    "<ul>\n  <li>x</li>\n</ul>",
    "f() {{ }}",
    "007",
]


def some_calls(form, rng):
    def call():
        text, lines = rng.choice(VALUES), [1, 2]
        return rng.choice(
            [
                ("save_file", {"path": rng.choice(VALUES), "text": text}),
                ("save_file", {"lines": lines, "text": text, "path": "a"}),
                ("shell", {"command": text, "timeout": 5}),
                ("clock", {}),
            ]
        )

    return [call() for _ in range(1 if MARKUPS[form].calls.alone else rng.randint(1, 3))]


def pieces(form, calls):
    """The calls as (role, text). The roles are "wrapper", "value", "value closer", "closer" and "other"."""
    spelling = MARKUPS[form].calls

    def markup(text):
        for part in filter(None, re.split(r"(<[^<>]+>|\[TOOL_CALLS\])", text.replace(ID, "a1B2c3D4e"))):
            yield "wrapper" if part in spelling.wrappers else "closer" if part in spelling.closers else "other", part

    def arguments(given):
        for key, value in given.items() if spelling.argument else ():
            is_text = isinstance(value, str)
            start, end = (spelling.argument if is_text else spelling.json_argument or spelling.argument).split(
                "{value}"
            )
            yield from [("other", start.replace("{key}", key)), ("value", value if is_text else json.dumps(value))]
            yield "value closer", end
        if not spelling.argument:
            yield "value", json.dumps(given, ensure_ascii=False)

    before, after = spelling.block.split("{calls}")
    found = list(markup(before))
    for index, (name, given) in enumerate(calls):
        start, end = spelling.call.replace("{name}", name).split("{arguments}")
        found += [*markup(spelling.between * bool(index) + start), *arguments(given), *markup(end)]
    return [*found, *markup(after)]


def written(form, calls):
    return "".join(text for _, text in pieces(form, calls))


def _misspelt(tag, rng):
    ways = [
        tag[:-3] + tag[-2:],
        tag[:-1] + "s>",
        tag.upper(),
        tag[:-1],
        tag.replace("/", "\\"),
        tag.replace("\uff5c", "|"),
    ]
    return rng.choice([way for way in (*ways, tag.replace(deepseek4.DSML, "")) if way != tag])


def _on_tag(change):
    """A change to a closing tag, which leaves the whitespace around it."""
    return lambda text, rng: text.replace(text.strip(), change(text.strip(), rng))


def _dropped(text, rng):
    return "\n" * ("\n" in text)


CLOSERS = ("value closer", "closer")
DAMAGES = {  # the roles that each applies to, and what it makes of such a piece
    "dropped": (CLOSERS, _dropped),
    "doubled": (CLOSERS, _on_tag(lambda tag, rng: tag + rng.choice(["", "\n"]) + tag)),
    "misspelt": (CLOSERS, _on_tag(_misspelt)),
    "spaced": (CLOSERS, _on_tag(lambda tag, rng: rng.choice([tag[:-1] + " >", "</ " + tag[2:], tag + " \n"]))),
    "unframed": (CLOSERS, lambda text, rng: text.strip()),
    "no opener": (("wrapper",), _dropped),
    "two openers": (("wrapper",), lambda text, rng: f"{text}\n{text}"),
}


def damaged(form, calls, damage, rng, everywhere=False):
    roles, change = DAMAGES[damage]
    found = pieces(form, calls)
    places = [index for index, (role, _) in enumerate(found) if role in roles]
    places = places if everywhere or not places else [rng.choice(places)]
    texts = [change(text, rng) if index in places else text for index, (_, text) in enumerate(found)]
    gone = {index + 1 for index in places if not texts[index] and found[index][0] == "closer"}  # each with its line
    return "".join(text for index, text in enumerate(texts) if not (index in gone and text.isspace()))


def parser_of(form, part="content", guided=False, **fields):
    return ReplyParser(MARKUPS[form], replace(CHAT, **fields), Opening(part), guided)


def read(form, text, cut=False, **options):
    """The parts of a reply, which are the same whether it comes whole or a character at a time."""

    def parts(chunks):
        parser = parser_of(form, **options)
        return joined([part for chunk in chunks for part in parser.feed(chunk)] + parser.finish(cut=cut))

    whole = parts([text])
    assert parts(text) == whole, text
    return whole
