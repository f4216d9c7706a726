"""The members of an object in a row, be they JSON or tags: each at most once, and none that is required left out."""

import math
from dataclasses import dataclass

from lanewise.core.text.grammars.lark import EMPTY, Rules, Unsupported, repeated

_BITS = 64  # of a rule's parameter


@dataclass(frozen=True)
class Members:
    """The members that an object may have, and how many."""

    required: list[bool]
    named: list[str]  # the rule of each
    other: str | None  # of any member that the schema does not name
    least: int = 0
    most: float = math.inf


def in_a_row(rules: Rules, members: Members, separator: str, *, ordered: bool) -> str:
    """The rule for an object's members.

    In any order, or if `ordered` in the schema's. Each gives way to the other where only that can keep count.
    """
    required = sum(members.required)
    limited = members.least > required or members.most < math.inf
    counted = limited and required < len(members.named)
    if counted and not members.least <= len(members.named) <= _BITS:
        raise Unsupported("minProperties and maxProperties are not supported with these optional properties")
    if counted or (members.named and not ordered and not limited and required <= _BITS):
        return _in_any_order(rules, members, separator)
    parts = list(zip(members.named, members.required, strict=True))
    if members.other and members.most > required:
        least, most = max(members.least - required - 1, 0), members.most - required - 1
        more = repeated(f"({separator} {members.other})", least, most)
        parts.append((rules.rule(f"{members.other} {more}"), members.least > required))
    if not parts:
        return EMPTY
    return _in_order(rules, parts, separator)[0] + "?" * (not any(needed for _, needed in parts))


def _in_order(rules: Rules, parts: list[tuple[str, bool]], separator: str) -> tuple[str, str]:
    """Rules for the parts as the start of a row, and as its rest. Halving keeps the compiler's recursion shallow."""
    if len(parts) == 1:
        ((part, required),) = parts
        return rules.rule(part), f"({separator} {part}){'?' * (not required)}"
    left, right = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    left_start, left_rest = _in_order(rules, left, separator)
    right_start, right_rest = _in_order(rules, right, separator)
    skipped = [] if any(required for _, required in left) else [right_start]
    return rules.rule(f"{left_start} {right_rest}", *skipped), rules.rule(f"{left_rest} {right_rest}")


def _in_any_order(rules: Rules, members: Members, separator: str) -> str:
    """The rule for members in any order.

    A parameter has a bit for each member that has come, the required ones first. Those past it may repeat.
    """
    pairs = sorted(zip(members.named, members.required, strict=True), key=lambda pair: not pair[1])
    named, required = [rule for rule, _ in pairs], sum(members.required)
    free = named[_BITS:] + ([members.other] if members.other and members.most == math.inf else [])
    member, rest, ways = rules.reserve(), rules.reserve(), []
    for bit, rule in enumerate(named[:_BITS]):
        due = f"bit_clear({bit})"
        if bit >= required and members.most < len(named):  # the last places are kept for the required members
            due = f"and({due}, bit_count_lt([{required}:{_BITS}], {members.most - required}))"
        ways.append(f"{rule} {rest}::set_bit({bit}) %if {due}")
    rules.define(f"{member}::_", *ways, *(f"{rule} {rest}::_" for rule in free))
    room = "true" if free else f"bit_count_lt(_, {min(members.most, len(named))})"
    whole = f"and({f'is_ones([0:{required}])' if required else 'true'}, bit_count_ge(_, {members.least}))"
    rules.define(f"{rest}::_", f"{separator} {member}::_ %if {room}", f"{EMPTY} %if {whole}")
    return rules.rule(f"{member}::0", *[EMPTY] * (not required and not members.least))
