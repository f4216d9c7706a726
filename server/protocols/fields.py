"""Reads a request's fields, and refuses them by name."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from lanewise.core.errors import RequestError
from lanewise.server.exchange import Json

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # or a long list of bad items would cost an error each
Harmless = Mapping[str, tuple[Any, ...]]  # controls that cannot be obeyed, each with the values that ask for nothing


class Fields(BaseModel):
    """An object in a request. Types are not coerced, unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(strict=True)
    refused: ClassVar[Harmless] = {}  # in a body, unless the class has a field of that name

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value

    @classmethod
    def read_body(cls, body: Json) -> Self:
        """Refusals come first, since some of those controls stand in for a required field."""
        refuse_unsupported(body, {name: values for name, values in cls.refused.items() if name not in cls.model_fields})
        return cls.read(body)

    @classmethod
    def read(cls, value: object, name: str = "") -> Self:
        """`name` is where the value lies in the body, unless it is the body."""
        try:
            return cls.model_validate(value)
        except ValidationError as invalid:
            errors = invalid.errors(include_url=False, include_input=False)[:8]
        # A field that may have several types has an error for each. The type that got furthest was the one meant.
        faults = [((name + _path(value, error)).removeprefix("."), _reason(error)) for error in errors]
        field = max((field for field, _ in faults if field.startswith(faults[0][0])), key=len)
        reasons = dict.fromkeys(reason for other, reason in faults if other == field)
        raise RequestError(field, f"{field}: {', or '.join(reasons)}")

    def at(self, path: str) -> Any:
        """The value that dots lead to. None if a step is absent."""
        value: Any = self
        for name in path.split("."):
            value = getattr(value, name, None)
        return value


class Typed(Fields):
    """Read first, where an object's type says how to read the rest."""

    type: str


def _path(value: Any, error: ErrorDetails) -> str:
    """An error's location, less the steps that name a union's member and are not in the body."""
    path = ""
    for step in error["loc"]:
        if isinstance(value, list) and isinstance(step, int):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and step in value:
            path, value = f"{path}.{step!s:.40}", value[step]
    if error["type"] == "missing" and not path.endswith(absent := f".{error['loc'][-1]}"):
        path += absent
    return path


def _reason(error: ErrorDetails) -> str:
    return "input should be an object" if error["type"] in ("model_type", "dict_type") else error["msg"].lower()


def agreed(spellings: Mapping[str, T | None], neutral: object = None) -> tuple[str, T | None]:
    """A control's value, and the field that gave it. Fields that disagree are refused, but a neutral value yields."""
    given: list[tuple[str, T | None]] = [(field, value) for field, value in spellings.items() if value is not None]
    chosen, *others = [pair for pair in given if pair[1] != neutral] or given or [("", None)]
    for field, value in others:
        if value != chosen[1]:
            raise RequestError(field, f"{field} and {chosen[0]} set the same thing, and disagree; send one of them")
    return chosen


def unsupported(field: str, why: str = "") -> RequestError:
    return RequestError(field, f"{field} is not supported{why}", "unsupported_parameter")


def refuse_unsupported(body: Json, harmless: Harmless) -> None:
    """Refuse each of these controls, unless it is null or asks for nothing. Dots lead into objects."""
    for field, values in harmless.items():
        value: Any = body
        for key in field.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value not in (None, *values):
            raise unsupported(field, f", except as {json.dumps(values[0])}" if values else "")


def renamed(error: RequestError, names: Mapping[str, str]) -> RequestError:
    """An error about a translated request, with the field's own name. Positions carry over if they are named."""
    name = names.get(error.field) or names.get(re.split(r"[.\[]", error.field)[0])
    if not name or name == error.field:
        return error
    message = re.sub(rf"(?<!\S){re.escape(error.field)}(?![\w\[.])", name, error.message, count=1)
    if name not in message and error.code != "context_length_exceeded":  # whose wording clients match
        message = f"{name}: {message}"
    return RequestError(name, message, error.code)
