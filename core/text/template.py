"""A model's chat template, run in a sandbox under the conventions that its authors tested it with."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from lanewise.core.errors import RequestError

_DICT_ATTRIBUTES = frozenset(dir(dict))


def render(source: str, variables: Mapping[str, Any]) -> str:
    try:
        return _compile(source).render(variables)
    except Exception as error:  # a template is a program, and can fail in any of Python's ways
        reason = " ".join(str(error).split())
        raise RequestError("messages", f"the model's chat template refused these messages: {reason:.300}") from error


@cache
def reads(source: str, variable: str) -> bool:
    names = _environment().parse(source).find_all(nodes.Name)
    return any(name.name == variable and name.ctx == "load" for name in names)


@cache
def _compile(source: str) -> jinja2.Template:
    return _environment().from_string(source, {"raise_exception": _raise_exception, "strftime_now": _strftime_now})


def _environment() -> jinja2.Environment:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag])
    environment.filters |= {"tojson": _tojson, "from_json": json.loads}
    return environment


def _tojson(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter would sort keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Templates spend most of their time on `message.role`, which Jinja only finds after a failed attempt."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
