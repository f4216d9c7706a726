"""Rewrites a command's arguments into our own spellings, before they are parsed."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from lanewise.commands.foreign.rules import Line, Meaning, Rule, Unhonoured
from lanewise.commands.foreign.table import FLAGS, VARIABLES, WIDER
from lanewise.core.errors import SetupError

HELP = ["-h", "--help"]
# Either of a pair overrides the variable for the first.
_RIVALS = {"--target": "--synthetic", "--drafter": "--synthetic-drafter", "--device": "--target-gpus"}


class WrongFlag(Exception):
    """A mistake that the parser would name wrongly."""


@dataclass(frozen=True)
class Command:
    name: str
    takes_value: Mapping[str, bool]  # for each of its own flags
    takes_argument: bool = False  # if not, a first word that is no flag names the model


@dataclass(frozen=True)
class Translation:
    arguments: list[str]
    notes: list[str]


@dataclass(frozen=True)
class _Given:
    flag: str  # or a variable
    value: str | None = None
    rule: Rule | None = None  # None for one of ours, and for what the parser will refuse

    @property
    def is_variable(self) -> bool:
        return self.rule is not None and self.flag in VARIABLES

    @property
    def as_flag(self) -> str:
        """A variable counts as the first flag with its rule."""
        same = (flag for flag, rule in FLAGS.items() if self.is_variable and rule is self.rule)
        return next(same, self.flag)

    def __str__(self) -> str:
        if self.value is None or (self.rule and self.rule.secret):
            return self.flag
        return f"{self.flag}{'=' if self.is_variable else ' '}{self.value}"


def translate(command: Command, arguments: Sequence[str], environment: Mapping[str, str]) -> Translation:
    """A flag overrides a variable. All that cannot be honoured is refused at once, so that one edit mends the line."""
    given = list(_split(command, deque(arguments)))
    if any(each.flag in HELP for each in given):
        return Translation(["--help"], [])
    _refuse_unknown_words(command, given)
    variables = [
        _Given(name, environment[name], rule)
        for name, rule in VARIABLES.items()
        if environment.get(name) and not any(each.rule is rule for each in given)
    ]
    line = {each.as_flag: each.value for each in (*variables, *given)}

    flags: list[tuple[str, str | None]] = []
    notes, refusals = [], []
    for each in (*given, *variables):
        try:
            meaning = _meaning(command, each, line)
        except Unhonoured as why:
            refusals.append(f"{each} ({why})")
            continue
        if meaning.note:
            notes.append(f"{each} has no effect: {meaning.note}")
        for flag, value in meaning.flags:
            if not each.is_variable:
                flags.append((flag, value))
            elif not any(name in (flag, _RIVALS.get(flag)) for name, _ in flags):
                notes.append(f"{each.flag} gives {flag} {value}")
                flags.insert(0, (flag, value))  # at the end, it could pass for a value that the last flag lacks
    if refusals:
        raise SetupError(f"cannot honour {'; '.join(refusals)}")
    return Translation([word for pair in flags for word in pair if word is not None], notes)


def _refuse_unknown_words(command: Command, given: list[_Given]) -> None:
    """The parser would read -xyz as -x, -y and -z."""
    for each in takewhile(lambda each: each.flag != "--", given):
        if each.rule is None and re.fullmatch(r"-[A-Za-z][\w-]+(=.*)?", each.flag):
            raise WrongFlag(f"there is no flag {each.flag}; `lanewise {command.name} --help` lists ours")


def _meaning(command: Command, given: _Given, line: Line) -> Meaning:
    if given.rule is None:
        return Meaning(((given.flag, given.value),))
    if given.rule.takes == "nothing" and given.value is not None:
        raise Unhonoured("it takes no value")
    if given.rule.takes in ("one", "many") and given.value is None:
        raise Unhonoured("it needs a value")
    meaning = given.rule.read(given.value or "", line)
    for flag, _ in meaning.flags:
        if flag not in command.takes_value:
            if given.is_variable or meaning.dispensable:  # a variable may be meant for another command
                return Meaning(note=f"`{command.name}` has no {flag}")
            raise Unhonoured(f"`{command.name}` has no {flag}")
    return meaning


def _split(command: Command, words: deque[str]) -> Iterator[_Given]:
    """Pairs flags with their values, so that a value which looks like a flag stays as it is."""
    if words and not (command.takes_argument or words[0].startswith("-")):
        yield _Given("--target", words.popleft())
    while words:
        word = words.popleft()
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-") if flag.startswith("--") else flag  # vLLM and llama.cpp take either
        ours = flag in command.takes_value
        rule = FLAGS.get(flag) if flag in WIDER or not ours else None
        if ours and rule and rule.takes == "one" and not (equals or words):
            rule = None  # the parser says that its value is missing
        if not (ours or rule):
            yield _Given(word)
        elif equals:
            yield _Given(flag, value, rule) if rule or command.takes_value[flag] else _Given(word)
        elif rule:
            yield _Given(flag, _value(rule, words), rule)
        else:
            yield _Given(flag, words.popleft() if command.takes_value[flag] and words else None)


def _value(rule: Rule, words: deque[str]) -> str | None:
    if rule.takes == "one":
        return words.popleft() if words else None
    values: list[str] = []
    while rule.takes != "nothing" and words and not words[0].startswith("-") and (rule.takes == "many" or not values):
        values.append(words.popleft())
    return " ".join(values) if values else None
