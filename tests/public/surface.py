"""The public surface as lines of text. To pin what a change adds: python -m tests.public.surface"""

import ast
import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import typer

import lanewise
from lanewise.api.arguments import Arguments
from lanewise.api.scores import ScoreArguments
from lanewise.api.tokenizer import EngineTokenizer
from lanewise.commands import app
from lanewise.commands.foreign import table
from lanewise.families import qwen3
from tests.support.operation import serving

PINNED = Path(__file__).with_suffix(".txt")


def python():
    for name in lanewise.__all__:
        kind = getattr(lanewise, name)
        yield from (f"python {name} is a {base.__name__}" for base in kind.__mro__[1:])
    for kind in (lanewise.Reply, lanewise.Score, lanewise.ToolCall, lanewise.Engine):
        names = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        names += [name for name, member in vars(kind).items() if isinstance(member, property)]
        yield from (f"python {kind.__name__}.{name}" for name in names)
    yield from (f"python control {name}" for name in Arguments.__annotations__)
    yield from (f"python control of score {name}" for name in ScoreArguments.__annotations__)
    yield from (f"python {line}" for line in signatures("Engine.tokenizer", EngineTokenizer) if "__init__" not in line)
    yield from (f"python {line}" for line in signatures("Engine", lanewise.Engine))


def family():
    """What the family that others copy takes from the core, or has ever taken."""
    names = {tuple(line.split()[1].rsplit(".", 1)) for line in pinned() if line.startswith("family lanewise.")}
    for file in Path(qwen3.__file__).parent.glob("*.py"):
        imports = [node for node in ast.parse(file.read_text("utf-8")).body if isinstance(node, ast.ImportFrom)]
        names |= {(node.module, alias.name) for node in imports for alias in node.names if ".core." in node.module}
    for module, name in names:
        yield f"family {module}.{name}"
        yield from (f"family {line}" for line in signatures(name, getattr(import_module(module), name)))


def signatures(name, thing):
    """A line for each parameter of a function, or of a class's public methods."""
    members = inspect.getmembers(thing, inspect.isfunction) if inspect.isclass(thing) else [("", thing)]
    for member, function in members:
        if (inspect.isfunction(function) and member[:1] != "_") or member in ("__init__", "__enter__"):
            for place, parameter in enumerate(inspect.signature(function).parameters.values()):
                at = f"{place}: " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
                yield f"{name}.{member}({at}{parameter.name}{default_of(parameter)})".replace(".(", "(")


def default_of(parameter):
    if parameter.default is parameter.empty:
        return ""
    return f"={parameter.default!r}" if isinstance(parameter.default, int | float | str | None) else "=..."


def commands():
    group = typer.main.get_group(app)
    for name, command in {"lanewise": group, **group.commands}.items():
        for option in command.params:
            yield from (f"command {name} {flag} = {option.default}" for flag in option.opts)
    yield from (f"foreign {name}" for name in (*table.FLAGS, *table.VARIABLES))


def fields(schema, schemas, path):
    """Every path to a value in a schema."""
    schema = schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    yield path
    for name, member in schema.get("properties", {}).items():
        yield from fields(member, schemas, f"{path}.{name}")
    for other in [*schema.get("anyOf", []), *filter(None, [schema.get("items")])]:
        yield from fields(other, schemas, path)


def http():
    with serving() as served:
        served.client.get("/health")
        description, samples = served.client.get("/openapi.json").json(), served.samples()
    yield from (f"metric {sample.name}" for sample in samples if not sample.name.endswith("_created"))
    for path, item in description["paths"].items():
        operation = item.get("post") or item["get"]
        for side, part in {"request": operation.get("requestBody"), "answer": operation["responses"]["200"]}.items():
            for form in part["content"].values() if part else ():
                yield from fields(form["schema"], description["components"]["schemas"], f"route {path} {side}")


def surface():
    return {*python(), *family(), *commands(), *http()}


def pinned():
    return set(PINNED.read_text("utf-8").splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | surface())), "utf-8")
