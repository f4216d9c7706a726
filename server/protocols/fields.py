"""Reads a request's fields, and refuses them by name."""

import json
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from lanewise.core.errors import RequestError
from lanewise.server.exchange import Json


class Fields(BaseModel):
    """An object in a request. Types are not coerced, unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value

    @classmethod
    def read(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as invalid:
            errors = invalid.errors(include_url=False, include_input=False)
        field = errors[0]["loc"][0]
        # A field that may have several types has an error for each.
        reasons = dict.fromkeys(error["msg"].lower() for error in errors if error["loc"][0] == field)
        raise RequestError(str(field), f"{field}: {', or '.join(reasons)}")


def refuse_unsupported(body: Json, harmless: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuse each of these controls, unless it is null or has one of the values that ask for nothing."""
    for field, values in harmless.items():
        if body.get(field) not in (None, *values):
            exception = f", except as {json.dumps(values[0])}" if values else ""
            raise RequestError(field, f"{field} is not supported{exception}", "unsupported_parameter")
