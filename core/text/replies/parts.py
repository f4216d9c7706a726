"""What a reply is made of, in the pieces in which it arrives. No piece is empty."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of a call's arguments.

    Joined, these are the JSON object of the last call that started. It is left open if the call breaks off.
    """

    text: str


Part = Reasoning | Content | CallStart | CallArguments
