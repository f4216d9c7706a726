"""Finds hazards in nvdisasm's listing of a kernel for Hopper."""

import re
from collections.abc import Iterator, Sequence

_INSTRUCTION = re.compile(r"\s*/\*\w+\*/\s+(?:@!?U?P\w+\s+)?(.*);")
_BRANCH = re.compile(r"BRA.*`\((\S+)\)")
_LEFT_OPERAND = re.compile(r"HGMMA\S* R\d+, R(\d+)")  # four registers from this one
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)")  # until at most so many groups are in flight
_WRITE = re.compile(r"(\S+) (?:P\w+, )?R(\d+)\b")
_ODD_DESCRIPTOR = re.compile(r"LDGSTS.*desc\[UR\d*[13579]\]")
_WRITE_NOTHING = ("HGMMA", "BAR", "BRX", "WARPSYNC", "R2P", "NANOSLEEP")


def overwritten_in_flight(listing: str) -> set[int]:
    """Registers that are written while an asynchronous dot may still be reading them.

    Each loop is walked twice, so that its start meets the dots that its end left running.
    """
    return {register for body in _loops(listing) for register in _overwritten([*body, *body])}


def misassembled_copies(listing: str) -> int:
    """Counts the illegal instructions that ptxas can make of a `cp.async` with a cache policy."""
    return len(_ODD_DESCRIPTOR.findall(listing))


def _loops(listing: str) -> Iterator[list[str]]:
    instructions: list[str] = []
    labels: dict[str, int] = {}
    for line in listing.splitlines():
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif match := _INSTRUCTION.match(line):
            instructions.append(match[1])
            if (branch := _BRANCH.match(match[1])) and branch[1] in labels:
                yield instructions[labels[branch[1]] :]


def _overwritten(instructions: Sequence[str]) -> Iterator[int]:
    in_flight: list[set[int]] = []  # the operands of each committed group, oldest first
    group: set[int] = set()
    for instruction in instructions:
        if operand := _LEFT_OPERAND.match(instruction):
            group.update(range(int(operand[1]), int(operand[1]) + 4))
        if instruction.startswith("HGMMA") and "gsb0" in instruction:
            in_flight, group = [*in_flight, group], set()
        elif wait := _WAIT.match(instruction):
            in_flight = in_flight[max(len(in_flight) - int(wait[1], 16), 0) :]
        else:
            yield from _written(instruction) & set().union(*in_flight)


def _written(instruction: str) -> set[int]:
    write = _WRITE.match(instruction)
    if not write or write[1].startswith(_WRITE_NOTHING) or "SETP" in write[1]:
        return set()
    suffixes = set(write[1].split("."))
    count = 4 if suffixes & {"128", "4"} else 2 if suffixes & {"64", "WIDE", "2"} else 1
    return set(range(int(write[2]), int(write[2]) + count))
