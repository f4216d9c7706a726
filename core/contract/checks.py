"""Lists the checks that a family's contract calls for, and judges one."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from lanewise.core.contract.cases import Case
from lanewise.core.contract.controls import planted
from lanewise.core.contract.gates import GATES
from lanewise.core.contract.registry import Contract, Control, Kernel, Operation
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared import SHARED
from lanewise.core.contract.verdicts import Breach, Finding, Gate, Verdict
from lanewise.core.family import Family


@dataclass(frozen=True)
class Check:
    """One gate on one case, with the kernels as they are or with a fault in one."""

    rig: Rig
    case: Case
    gate: Gate
    fault: tuple[Kernel, Control] | None = None

    @property
    def wanted(self) -> Finding:
        return Finding.BREACHED if self.fault else Finding.HELD

    def planted(self) -> AbstractContextManager[None]:
        return planted(*self.fault) if self.fault else nullcontext()


def contract_of(family: Family) -> Contract:
    """The module `contract` beside the family's loader. Without one, the shared kernels are judged at their edges."""
    loader = sys.modules.get(getattr(family.load, "__module__", ""))
    name = f"{loader.__package__}.contract" if loader and loader.__package__ else None
    own: Contract = import_module(name).CONTRACT if name and find_spec(name) else Contract()
    return Contract(own.served, (*SHARED, *own.operations))


def gates_on(rig: Rig, operation: Operation) -> list[Gate]:
    """The gates that a rig can judge."""
    if rig.device is None:
        return [Gate.LIMITS]
    blind = (Gate.ROWS, Gate.LIMITS) if rig.interpreted and operation.dots else (Gate.LIMITS,)
    return [gate for gate in Gate if gate not in blind]


def checks_of(contract: Contract, operation: Operation, rig: Rig, gates: Sequence[Gate] = tuple(Gate)) -> list[Check]:
    return list(dict.fromkeys(_checks(contract, operation, rig, [g for g in gates_on(rig, operation) if g in gates])))


def _checks(contract: Contract, operation: Operation, rig: Rig, gates: Sequence[Gate]) -> Iterator[Check]:
    kernels, served = operation.kernels(rig.kind), [] if rig.interpreted else contract.served_by(operation)
    if not kernels:
        return
    for listed in served if served and rig.device is None else (*operation.edges, *served):
        yield from (Check(rig, case, gate) for case in listed.fitted(rig) for gate in gates if case.has(gate))
    for kernel in kernels:
        for control in kernel.controls:
            if control.gate in gates and control.chip in (None, rig.chip):
                yield Check(rig, operation.edges[0], control.gate, (kernel, control))


def judge(check: Check) -> Verdict:
    try:
        check.rig.ops  # noqa: B018  # a back end must be imported before a fault is planted in it
        with check.planted(), np.errstate(all="ignore"):
            GATES[check.gate](check.rig, check.case)
    except Breach as breach:
        return Verdict(Finding.BREACHED, str(breach))
    except Exception as error:
        return Verdict(Finding.CRASHED, f"{type(error).__name__}: {error}".strip())
    return Verdict(Finding.HELD)
