"""The gates by name, and what they can find."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto


class Gate(IntEnum):
    NON_FINITE = 1
    MEMORY = 2
    BOUND = 3
    SUMS = 4
    ROWS = 5
    LIMITS = 6


class Breach(Exception):
    """A kernel broke the contract. Any other exception is a crash, which never counts as catching a control."""


class Finding(Enum):
    HELD = auto()
    BREACHED = auto()
    CRASHED = auto()


@dataclass(frozen=True)
class Verdict:
    finding: Finding
    detail: str = ""
