"""The grammar of a call's arguments, be they one JSON object or a tag each."""

from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from lanewise.core.text.calls import LONGEST_NAME
from lanewise.core.text.chat import Schema
from lanewise.core.text.lark import ANY, ONE_LINE, Rules, Unsupported, literal, without
from lanewise.core.text.markup import Calls, Marker, between_placeholders
from lanewise.core.text.matcher import grammar_fault
from lanewise.core.text.schemas import Typing, own_types, own_values

_KEY = r"/[A-Za-z0-9_$@.:\-\[\] \x80-\xFE]{1,80}/"
_CHARACTER = "(?su:.)"
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "not", "if"}
_ACROSS_ARGUMENTS = {"const", "enum", "maxProperties", "minProperties", "patternProperties", "propertyNames"}

_DATE = r"[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_FORMATS = {  # llguidance has its own, but only for strings in quotes
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:\/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def any_arguments(rules: Rules, form: Calls) -> str:
    if form.argument is None:
        return rules.json({"type": "object"}, ONE_LINE)
    forms = [between_placeholders(text) for text in (form.argument, form.json_argument) if text]
    each = [f"{literal(start)} {_KEY} {literal(middle)} {_any_value(rules, end)}" for start, middle, end in forms]
    return rules.rule(*each) + "*"


def arguments_of(rules: Rules, form: Calls, schema: Schema) -> str:
    """Tagged arguments come in the schema's order, as llguidance has those of a JSON object."""
    if form.argument is None:
        return rules.json({**schema, "type": "object"}, ONE_LINE)
    typing = Typing(schema)
    objects = [branch for branch in typing.branches(schema) if "object" in own_types(branch)]
    if not objects:
        raise Unsupported("it allows no object")
    return rules.rule(*(_tagged_object(rules, form, typing, branch) or '""' for branch in objects))


def _tagged_object(rules: Rules, form: Calls, typing: Typing, schema: Schema) -> str:
    _refuse(schema, _COMBINING | _ACROSS_ARGUMENTS, "among tagged arguments")
    others, required = schema.get("additionalProperties", True), schema.get("required", [])
    if "properties" not in schema and not required and others is True:
        return any_arguments(rules, form)
    declared = schema.get("properties", {})
    members = {**declared, **{key: others for key in required if key not in declared}}
    return " ".join(
        _tagged_argument(rules, form, typing, key, member) + ("" if key in required else "?")
        for key, member in members.items()
        if member is not False
    )


def _tagged_argument(rules: Rules, form: Calls, typing: Typing, key: str, schema: Any) -> str:
    start, middle, end = between_placeholders(form.argument or "")
    if key != key.strip() or len(key) > LONGEST_NAME or middle.strip()[0] in key:
        raise Unsupported(f"the name {key!r:.40} cannot stand in a tag")
    branches = typing.branches(schema)
    closer = Marker.of(end)
    strings = [_raw_string(branch, closer) for branch in branches if "string" in own_types(branch)]
    alternatives = []
    if strings:
        value = rules.shortest(" | ".join(f"({string})" for string in strings))
        alternatives.append(f"{literal(start + key + middle)} {value} {literal(closer.after)}")
    # Where only the text tells a string from other values, any text already covers them.
    if (form.json_argument or _raw_string({}, closer) not in strings) and typing.types(schema) != {"string"}:
        start, middle, end = between_placeholders(form.json_argument or form.argument or "")
        others = {"anyOf": [_not_string(b) for b in branches if own_types(b) != ["string"]]} if strings else schema
        value = rules.rule(rules.json(_alone(others, typing.root), ONE_LINE), *_python_literals(branches))
        alternatives.append(f"{literal(start + key + middle)} {value} {literal(end)}")
    return rules.rule(*alternatives)


def _any_value(rules: Rules, end: str) -> str:
    closer = Marker.of(end)
    return f"{rules.shortest(_raw_string({}, closer))} {literal(closer.after)}"


def _raw_string(schema: Schema, closer: Marker) -> str:
    """The strings that a schema without alternatives allows, without quotes and with their closing tag."""
    _refuse(schema, _COMBINING, "on a tagged string")
    least, most = int(schema.get("minLength", 0)), int(schema["maxLength"]) if "maxLength" in schema else None
    terms = []
    if (values := own_values(schema)) is not None:
        terms.append(" | ".join(literal(value) or '""' for value in values if isinstance(value, str)))
    if "pattern" in schema:
        terms.append(_searched(schema["pattern"]))
    if "format" in schema:
        if schema["format"] not in _FORMATS:
            raise Unsupported(f"a tagged string may have the formats {', '.join(_FORMATS)}, not {schema['format']:.40}")
        terms.append(f"/{_FORMATS[schema['format']]}/")
    if not terms:
        return _of_length(least, most, closer)
    text = " & ".join(f"({term})" for term in [*terms, _characters(least, most), without(closer.tag)])
    string = f"({text}) {literal(closer.before + closer.tag)}"
    if "pattern" in schema:  # a reply would only find out once it had opened the call
        rules = Rules()
        if fault := grammar_fault(rules.grammar(rules.shortest(string))):
            raise Unsupported(f"no string without {closer.tag} can be found for its pattern: {fault}")
    return string


def _of_length(least: int, most: int | None, closer: Marker) -> str:
    """Keeping the tag out of thousands of counted characters is too much for the lexer.

    So it is kept out of a string's head, where it would come too soon. After that, the first tag ends the lexeme.
    """
    tag, framed, untagged = literal(closer.tag), literal(closer.before + closer.tag), without(closer.tag)
    if not least:
        return f"{_characters(0, most)} ({framed} | {tag})"
    head = least + len(closer.before + closer.tag)
    if most is not None and most <= head:
        return f"({_characters(least, most)} & {untagged}) {framed}"
    rest = _of_length(0, None if most is None else most - head, closer)
    return (
        f"({_characters(least, head)} & {untagged}) {framed}"
        f" | ({_characters(least + len(closer.before), head)} & {untagged}) {tag}"
        f" | ({_characters(head, head)} & {untagged}) {rest}"
    )


def _characters(least: int, most: int | None) -> str:
    return ANY if not least and most is None else f"/{_CHARACTER}{{{least},{'' if most is None else most}}}/"


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it is anchored."""
    starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
    inner = regex_to_lark(pattern[starts : len(pattern) - ends], "dw")
    return f"/{'' if starts else f'{_CHARACTER}*'}(?u:{inner}){'' if ends else f'{_CHARACTER}*'}/"


def _not_string(schema: Schema) -> Schema:
    return {**schema, "type": [name for name in own_types(schema) if name != "string"]}


def _python_literals(branches: list[Schema]) -> list[str]:
    """Some templates print these as Python does, and their models have learnt to."""
    types = {b["type"] for b in branches if isinstance(b.get("type"), str) and not b.keys() & {"enum", "const", "not"}}
    return ['"True" | "False"'] * ("boolean" in types) + ['"None"'] * ("null" in types)


def _alone(part: Any, root: Schema) -> Schema:
    """A part of a schema as a schema of its own, whose references lead into a copy of the root."""
    moved = _moved(part)
    return {"allOf": [part]} if moved == part else {"allOf": [moved], "$defs": {"root": _moved(root)}}


def _moved(node: Any) -> Any:
    if isinstance(node, list):
        return [_moved(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    inner = {key: _moved(item) for key, item in node.items() if key != "$id" or not isinstance(item, str)}
    local = isinstance(reference := node.get("$ref"), str) and reference.startswith("#")
    return inner | {"$ref": f"#/$defs/root{node['$ref'][1:]}"} if local else inner


def _refuse(schema: Schema, keywords: set[str], place: str) -> None:
    if found := keywords & schema.keys():
        raise Unsupported(f"{min(found)} is not supported {place}")
