"""Jinja's sandbox, with the conventions that the authors of chat templates tested them under.

It runs in a worker process, and imports nothing of Lanewise, so that a worker starts quickly.
"""

import json
import pickle
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Sandbox(sandbox.SandboxedEnvironment):
    """Jinja's sandbox, as chat templates need it.

    A template may change the lists and dicts that it makes, but not those that it is given.
    """

    given: Mapping[str, Any]
    _given_ids: set[int] | None

    def run(self, source: str, variables: Mapping[str, Any]) -> Iterator[str]:
        self.given, self._given_ids = variables, None
        return _compile(source).generate(variables)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Templates spend most of their time on `message.role`, which Jinja only finds after a failed attempt."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if sandbox.modifies_known_mutable(obj, attr):
            self._given_ids = self._given_ids or set(_container_ids(self.given))
            if id(obj) in self._given_ids:
                return False
        return super().is_safe_attribute(obj, attr, value)


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _container_ids(value: object) -> Iterator[int]:
    if isinstance(value, list | dict):
        yield id(value)
        for item in value.values() if isinstance(value, dict) else value:
            yield from _container_ids(item)


def _tojson(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """The `tojson` filter of transformers.

    Jinja's own filter would sort keys, escape HTML, and refuse what `map` and `select` yield.
    """
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_as_json, **layout)


def _as_json(value: Any) -> list[Any] | None:
    return None if isinstance(value, jinja2.Undefined) else list(value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag])
_SANDBOX.filters |= {"tojson": _tojson, "from_json": json.loads, "safe": str}  # Jinja's `safe` escapes its neighbours
_SANDBOX.globals["raise_exception"] = _raise_exception
_compile = lru_cache(maxsize=16)(_SANDBOX.from_string)


def rendered(job: bytes, longest: int) -> str:
    """The text of a pickled source and its variables, up to `longest` characters. A refusal is a `ValueError`."""
    pieces = []
    try:
        for piece in _SANDBOX.run(*pickle.loads(job)):
            pieces.append(piece)
            if (longest := longest - len(piece)) < 0:
                break
        else:
            return "".join(pieces)
    except MemoryError:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno}: {error.message}") from None
    except Exception as error:  # a template is a program, and can fail in any of Python's ways
        raise ValueError(" ".join(str(error)[:1000].split())) from None
    raise OverflowError("it writes far more text than it was given")
