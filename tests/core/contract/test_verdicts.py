"""What the contract makes of faults, crashes and controls that do not work."""

import os
from dataclasses import dataclass, replace

import pytest

from lanewise.core.contract import report, runner
from lanewise.core.contract.checks import Check, contract_of, judge
from lanewise.core.contract.registry import Contract, Control, kernel
from lanewise.core.contract.rigs import CHIPS, Rig
from lanewise.core.contract.runner import Runner
from lanewise.core.contract.shared import SHARED
from lanewise.core.contract.shared.copies import MOVE, TAKE, Take
from lanewise.core.contract.verdicts import Finding, Gate, Verdict
from lanewise.core.family import Family
from tests.families.qwen35.models import tiny_qwen35
from tests.support.launches import launched_by, registered

CPU = Rig("cpu")
(TAKE_KERNEL,) = TAKE.cpu


@dataclass(frozen=True)
class Broken(Take):
    def launch(self, ops, x, rows):
        raise RuntimeError("no such launch")


class Fatal:
    """Ends the process that unpickles it."""

    def __reduce__(self):
        return os._exit, (1,)


def outcome(*operations, rig=CPU, verdict_of=judge):
    lines = []
    tally = report.run(report.plan_for(Contract(operations=operations), [rig]), verdict_of, lines.append)
    return tally, "\n".join(lines)


def take_with(control):
    return replace(TAKE, cpu=[kernel(TAKE_KERNEL.module, TAKE_KERNEL.name, control)])


def test_a_control_that_passes_fails_the_run():
    tally, text = outcome(take_with(Control(Gate.BOUND, "is harmless", "x[rows[row]]", "x[rows[row] + 0]")))
    assert not tally.passed
    assert tally.summary("f") == "SUMMARY f: 1 kernels, 1 pass, 0 fail; 1 controls, 0 red as planted, 1 missed"
    assert "MISSED by gate 3: take is harmless: it passed" in text


def test_a_control_that_no_longer_matches_is_missed_and_says_why():
    tally, text = outcome(take_with(Control(Gate.BOUND, "is stale", "no such text", "")))
    assert not tally.passed
    assert "'no such text' must occur once in lanewise.core.kernels.cpu.rowwise, but occurs 0 times" in text


def test_a_kernel_cannot_be_registered_without_a_control():
    with pytest.raises(ValueError, match="has no control"):
        kernel(TAKE_KERNEL.module, TAKE_KERNEL.name)


def test_a_crash_fails_its_kernel_catches_no_control_and_hides_no_other():
    tally, text = outcome(replace(TAKE, edges=[Broken(8)]), MOVE)
    assert tally.summary("f") == "SUMMARY f: 2 kernels, 1 pass, 1 fail; 2 controls, 1 red as planted, 1 missed"
    assert "FAIL gate 3, Broken(width=8): crashed: RuntimeError: no such launch" in text


def test_the_checks_go_on_after_one_kills_its_process():
    with Runner() as runner:
        assert runner.verdict(Check(CPU, Fatal(), Gate.BOUND)).finding is Finding.CRASHED
        assert runner.verdict(Check(CPU, Take(37), Gate.BOUND)).finding is Finding.HELD


@pytest.mark.parametrize(
    ("control", "detail"),
    [
        (("take", "skips a row"), "an output is unwritten"),
        (("norm", "writes past its row"), "guard bytes were written to"),
        (("swiglu", "works in place"), "an input was written to"),
    ],
)
def test_gate_2_tells_its_three_faults_apart(control, detail):
    checks = [check for checks in report.plan_for(Contract(operations=SHARED), [CPU]).values() for check in checks]
    (check,) = (check for check in checks if check.fault and (check.fault[0].name, check.fault[1].fault) == control)
    assert detail in judge(check).detail
    assert judge(replace(check, fault=None)).finding is Finding.HELD


@pytest.mark.parametrize("rig", [CPU, Rig("cuda", "sm_90"), *(Rig(None, chip) for chip in CHIPS)], ids=lambda r: r.name)
def test_every_gate_has_a_control_on_every_back_end(rig):
    controls = [
        control for operation in SHARED for kernel in operation.kernels(rig.kind) for control in kernel.controls
    ]
    gates = set(Gate) - {Gate.LIMITS} if rig.device else {Gate.LIMITS}
    assert gates <= {control.gate for control in controls if control.chip in (None, rig.chip)}


def test_a_check_that_crashes_among_the_compilers_is_left_to_be_judged_alone(monkeypatch):
    sound, crashing = (Check(Rig(None, chip), TAKE.edges[0], Gate.LIMITS) for chip in CHIPS[:2])
    verdicts = {sound: Verdict(Finding.HELD), crashing: Verdict(Finding.CRASHED, "ptxas was killed")}
    monkeypatch.setattr(runner, "judge", verdicts.get)
    assert runner._compile([sound, crashing]) == {sound: verdicts[sound]}


def test_the_interpreter_does_not_claim_the_bits_of_dots():
    pytest.importorskip("triton")
    plan = report.plan_for(Contract(operations=SHARED), [Rig("interpreter")], [Gate.ROWS])
    assert {operation.name for operation in SHARED if operation.gpu} - {operation.name for _, operation in plan} == {
        "matmul",
        "streamed_matmul",
        "normed_matmul",
        "narrow_experts",
        "narrow_matmul",
        "attend",
        "attend_block",
        "attend_packed",
        "attend_variant",
        "expert_matmul",
    }


def test_a_family_without_a_contract_gets_the_shared_kernels():
    assert contract_of(Family("bare", (), (), load=os.path.join)).operations == SHARED


def test_a_kernel_that_is_not_registered_is_found(tmp_path):
    launched = launched_by(tiny_qwen35(tmp_path), "cpu")
    strangers = {name for _, name in launched - registered(Contract(operations=SHARED), "cpu")}
    assert strangers == {"_delta_steps", "_delta_recur", "_gated_norm"}
