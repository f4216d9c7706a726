"""All that a reply's grammar follows from. It crosses to the process that compiles it, and is the key of the cache."""

from dataclasses import dataclass

from lanewise.core.text.grammars.constraints import Constraint
from lanewise.core.text.grammars.lark import Spelling
from lanewise.core.text.markup import Markup, Opening


@dataclass(frozen=True)
class Callee:
    """A tool that may be called, with the schema that its arguments are held to."""

    name: str
    schema: str = "{}"  # as JSON
    subject: str | None = None  # what errors call the schema; None if it is enforced only where it can be


@dataclass(frozen=True)
class Openers:
    """How a reply that must be calls spells its markup."""

    thought: Spelling  # the tag that opens reasoning
    direct: Spelling  # from the prompt to the first call's name
    reasoned: Spelling  # from the tag that closes reasoning to that name
    further: Spelling  # from one call to the next one's name


@dataclass(frozen=True)
class Demand:
    """What a request asks of its reply's content and calls."""

    content: Constraint | None  # with a schema as its JSON
    markup: Markup = Markup()  # noqa: RUF009
    opening: Opening = Opening()  # noqa: RUF009
    tools: tuple[Callee, ...] = ()  # that may be called
    barred: tuple[str, ...] = ()  # the names of tools that may not
    parallel: bool = True
    forced: Openers | None = None
