"""The ways in which a request can constrain its reply. It may use one of them."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from lanewise.core.errors import RequestError
from lanewise.core.text.grammars.constraints import Constraint
from lanewise.server.bodies import parse_json
from lanewise.server.exchange import Json
from lanewise.server.protocols.fields import Fields, Many, agreed

_ANY_OBJECT = {"type": "object"}
_KINDS: dict[str, Literal["json", "regex", "choice", "grammar"]] = {
    "json_schema": "json",
    "guided_json": "json",
    "structured_outputs.json": "json",
    "regex": "regex",
    "guided_regex": "regex",
    "structured_outputs.regex": "regex",
    "guided_choice": "choice",
    "structured_outputs.choice": "choice",
    "grammar": "grammar",
    "ebnf": "grammar",
    "guided_grammar": "grammar",
    "structured_outputs.grammar": "grammar",
}


class JsonSchema(Fields):
    value: Json | None = Field(None, alias="schema")
    properties: Json | None = None  # which show that a schema stands in the place of its wrapper


class ResponseFormat(Fields):
    """The schema lies in `json_schema`, or beside the type, as Responses, Messages and llama.cpp have it."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    value: Json | None = Field(None, alias="schema")

    def constraints(self, field: str, schema_field: str = "schema") -> Iterator[Constraint]:
        """`schema_field` is where the protocol has its schema."""
        wrapper = self.json_schema or JsonSchema.read({})
        _, schema = agreed({f"{field}.json_schema.schema": wrapper.value, f"{field}.schema": self.value})
        if schema is None and wrapper.properties is not None:
            raise RequestError(f"{field}.json_schema", f"{field}.json_schema must hold its schema under the key schema")
        if schema is None and self.type == "json_schema" and not self.json_schema:
            raise RequestError(f"{field}.{schema_field}", f"{field}.{schema_field}: field required")
        if schema is not None and self.type == "text":
            raise RequestError(f"{field}.type", f"{field}.type is text, but a schema is given")
        if self.type == "json_object":
            yield Constraint("json", schema or _ANY_OBJECT, field)
        elif self.type == "json_schema":
            yield Constraint("json", _ANY_OBJECT if schema is None else schema, field)


class StructuredOutputs(Fields):
    value: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Many[str] | None = None
    grammar: str | None = None


class FormatFields(Fields):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    format: Literal["", "json"] | Json = ""  # Ollama's
    json_schema: Json | str | None = None
    guided_json: Json | str | None = None
    regex: str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    grammar: str | None = None
    ebnf: str | None = None
    guided_grammar: str | None = None

    def constraint(self) -> Constraint | None:
        """A demand for any JSON object yields to a schema."""
        given = {constraint.field: constraint for constraint in self._constraints()}
        agreed({field: constraint.kind for field, constraint in given.items()})
        field, _ = agreed({field: constraint.source for field, constraint in given.items()}, neutral=_ANY_OBJECT)
        return given.get(field)

    def _constraints(self) -> Iterator[Constraint]:
        if self.response_format:
            yield from self.response_format.constraints("response_format", "json_schema")
        if self.format:
            yield Constraint("json", self.format if isinstance(self.format, dict) else _ANY_OBJECT, "format")
        if self.structured_outputs and self.structured_outputs.json_object:
            yield Constraint("json", _ANY_OBJECT, "structured_outputs.json_object")
        for field, kind in _KINDS.items():
            if (source := self.at(field.replace(".json", ".value"))) not in (None, ""):
                yield Constraint(kind, _source(field, kind, source), field)


def _source(field: str, kind: str, given: Any) -> Any:
    """vLLM and SGLang also take a schema as text."""
    if kind == "json" and isinstance(given, str):
        return parse_json(given.encode(errors="surrogatepass"), field)
    return tuple(given) if kind == "choice" else given
