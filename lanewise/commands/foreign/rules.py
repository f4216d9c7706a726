"""The kinds of thing that another server's flag can mean here."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from lanewise.commands.prompt_file import read_prompt
from lanewise.core.errors import RequestError

Line = Mapping[str, str | None]  # every flag that was given, as it was spelt, with its last value


@dataclass(frozen=True)
class Meaning:
    flags: tuple[tuple[str, str | None], ...] = ()  # ours, with their values
    note: str | None = None  # why it has no effect
    dispensable: bool = False  # a command that lacks our flag goes on without it


class Unhonoured(Exception):
    """Says why."""


@dataclass(frozen=True)
class Rule:
    read: Callable[[str, Line], Meaning]  # the value is empty if there is none
    takes: Literal["nothing", "one", "maybe one", "many"] = "one"
    secret: bool = False  # no message repeats its value


def alias(flag: str, convert: Callable[[str], str] = str) -> Rule:
    return Rule(lambda value, line: Meaning(((flag, convert(value)),)))


def sets(flag: str, value: str | None = None) -> Rule:
    return Rule(lambda _, line: Meaning(((flag, value),)), "nothing")


def sets_cache(form: str) -> Rule:
    return Rule(lambda _, line: Meaning((("--cache-type-k", form), ("--cache-type-v", form))), "nothing")


def needless(why: str) -> Rule:
    """Plumbing, tuning that is automatic here, or a request for what happens anyway. No reply depends on it."""
    return Rule(lambda value, line: Meaning(note=why))


def refused(why: str) -> Rule:
    def read(value: str, line: Line) -> Meaning:
        raise Unhonoured(why)

    return Rule(read)


def bare(rule: Rule) -> Rule:
    return replace(rule, takes="nothing")


def by_value(cases: Mapping[str, Rule], otherwise: Rule) -> Rule:
    """A case for the empty value makes the value optional."""
    takes = "maybe one" if "" in cases else otherwise.takes
    return Rule(lambda value, line: cases.get(value.lower(), otherwise).read(value, line), takes)


def unless_given(flag: str, rule: Rule) -> Rule:
    return replace(rule, read=lambda value, line: Meaning() if flag in line else rule.read(value, line))


def last_of(line: Line, spellings: str) -> str | None:
    """The value of a flag that has several spellings."""
    return next((value for flag, value in reversed([*line.items()]) if flag in spellings.split()), None)


def gpu(value: str) -> str:
    """From 1, cuda:1, hip:1 or auto:1. PyTorch calls AMD's cards cuda too."""
    if not (found := re.fullmatch(r"(?:(?:cuda|hip|auto):)?([0-9]+)", value)):
        raise Unhonoured("it takes one GPU, such as 1 or cuda:1")
    return f"cuda:{found[1].lstrip('0') or 0}"


def gpus(value: str) -> str:
    return ",".join(map(gpu, value.split(",")))


def mib_of_gib(value: str) -> str:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", value):
        raise Unhonoured("it takes a number of GiB")
    return str(round(float(value) * 2**10))


def mib_of_bytes(value: str) -> str:
    if not re.fullmatch(r"[0-9]{1,18}", value):
        raise Unhonoured("it takes a number of bytes")
    return str(max(int(value) >> 20, 1))


def glp(value: str, line: Line) -> Meaning:
    """`--glp-alpha` replaces the scale that the file gives. The quotes let its name hold a comma."""
    alpha = line.get("--glp-alpha")
    flag, item = ("--control-vector", value) if alpha is None else ("--control-vector-scaled", f"{value}:{alpha}")
    return Meaning(((flag, '"{}"'.format(item.replace('"', '""')) if "," in item else item),))


def glp_alpha(value: str, line: Line) -> Meaning:
    if "--glp" not in line:
        raise Unhonoured("it needs a --glp")
    return Meaning()


def keys_in_file(value: str, line: Line) -> Meaning:
    """A file with no key is refused, since the server would then be open to all."""
    try:
        lines = [text.strip() for text in read_prompt(Path(value)).split("\n")]
    except RequestError as error:
        raise Unhonoured(str(error)) from None
    if not (keys := [key for key in lines if key and not key.startswith("#")]):
        raise Unhonoured("the file holds no key")
    return Meaning(tuple(("--api-key", key) for key in keys))


def model_alias(value: str, line: Line) -> Meaning:
    """llama.cpp's first alias is the model's id. TensorFold's stand beside its --name."""
    if last_of(line, "--name --model-name"):
        return Meaning(note="a request may name any model")
    return Meaning((("--name", value.partition(",")[0]),), dispensable=True)


def drafter_or_length(value: str, line: Line) -> Meaning:
    """Lucebox's --draft names a drafter, and llama.cpp's counted tokens."""
    is_length = value.isdecimal() and not os.path.exists(value)
    return (PLANNED if is_length else alias("--drafter")).read(value, line)


def template_variables(value: str, line: Line) -> Meaning:
    """Those that have a flag here: whether the model reasons, and how long."""
    try:
        variables = json.loads(value).items()
    except (ValueError, AttributeError, RecursionError):
        raise Unhonoured("it takes a JSON object") from None
    flags: list[tuple[str, str | None]] = []
    for variable in variables:
        match variable:
            case "enable_thinking" | "thinking", bool(thinks):
                flags.append(("--thinking" if thinks else "--no-thinking", None))
            case "reasoning_effort", str(effort):
                flags.append(("--reasoning-effort", effort))
            case _:
                raise Unhonoured("only --thinking and --reasoning-effort have flags; a request may set the others")
    return Meaning(tuple(flags))


DEFAULT = needless("that is the default here")
PLUMBING = needless("it is another server's plumbing")
PLANNED = needless("the scheduler chooses each round's drafts")
CHUNKS = needless("chunks are sized to the memory, and never change a reply")
CACHE_SIZE = needless("the prefix cache sizes itself; see --snapshot-memory and --kv-cache-budget")
PER_REQUEST = refused("each request sets this for itself")
OWN_SETTINGS = refused("a model runs with the settings in its files")
NO_ADAPTERS = refused("merge the adapter into the weights, and give those to --target")
NO_TLS = refused("the server speaks plain HTTP; put a TLS proxy in front of it")
