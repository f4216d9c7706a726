"""Runs a family's contract, and says what came of it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lanewise.core.contract.checks import Check, checks_of, gates_on
from lanewise.core.contract.registry import Contract, Operation
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.verdicts import Finding, Gate, Verdict

Plan = dict[tuple[Rig, Operation], list[Check]]

_LONGEST_DETAIL = 600


@dataclass
class Tally:
    kernels: dict[tuple[str, str], bool] = field(default_factory=dict)  # whether each has passed in every operation
    controls: Counter[bool] = field(default_factory=Counter)  # by whether they were caught

    @property
    def passed(self) -> bool:
        return all(self.kernels.values()) and not self.controls[False]

    def summary(self, family: str) -> str:
        passes = sum(self.kernels.values())
        return (
            f"SUMMARY {family}: {len(self.kernels)} kernels, {passes} pass, {len(self.kernels) - passes} fail; "
            f"{self.controls.total()} controls, {self.controls[True]} red as planted, {self.controls[False]} missed"
        )


def plan_for(contract: Contract, rigs: Sequence[Rig], gates: Sequence[Gate] = tuple(Gate)) -> Plan:
    plan = {(rig, op): checks_of(contract, op, rig, gates) for rig in rigs for op in contract.operations}
    return {key: checks for key, checks in plan.items() if checks}


def run(plan: Plan, verdict_of: Callable[[Check], Verdict], say: Callable[[str], None]) -> Tally:
    """Says a line for each operation on each rig as soon as it is known, and one more for each surprise."""
    tally = Tally()
    for (rig, operation), checks in plan.items():
        verdicts = {check: verdict_of(check) for check in checks}
        held = {check: verdict.finding is check.wanted for check, verdict in verdicts.items()}
        sound = [check for check in checks if not check.fault]
        caught = [held[check] for check in checks if check.fault]
        for kernel in operation.kernels(rig.kind):
            name = kernel.module, kernel.name
            tally.kernels[name] = tally.kernels.get(name, True) and all(held[check] for check in sound)
        tally.controls.update(caught)

        marks = "  ".join(
            f"{gate.value} {_mark(rig, operation, gate, [held[check] for check in sound if check.gate is gate]):<8}"
            for gate in Gate
            if (gate is Gate.LIMITS) == (rig.device is None)
        )
        cases = len({check.case for check in sound})
        say(f"{rig.name:<12}{operation.name:<16}{marks}{cases:>4} cases, {sum(caught)} of {len(caught)} controls red")
        for check in checks:
            if not held[check]:
                say(f"    {describe(check, verdicts[check])}")
    return tally


def describe(check: Check, verdict: Verdict) -> str:
    detail = " ".join(verdict.detail.split())
    if len(detail) > _LONGEST_DETAIL:
        detail = f"{detail[: _LONGEST_DETAIL // 2]} ... {detail[-_LONGEST_DETAIL // 2 :]}"
    detail = f"crashed: {detail}" if verdict.finding is Finding.CRASHED else detail
    if check.fault is None:
        return f"FAIL gate {check.gate.value}, {check.case}: {detail}"
    kernel, control = check.fault
    return f"MISSED by gate {check.gate.value}: {kernel.name} {control.fault}: {detail or 'it passed'}"


def _mark(rig: Rig, operation: Operation, gate: Gate, held: Sequence[bool]) -> str:
    if gate not in gates_on(rig, operation):
        return "unjudged"
    return "-" if not held else "pass" if all(held) else "FAIL"
