"""Every family's kernels, shared and its own, are registered and keep the contract on the device under test."""

import pytest

from lanewise.core.contract import report
from lanewise.core.contract.checks import contract_of
from lanewise.core.contract.controls import altered_source, in_cuda
from lanewise.core.contract.registry import Contract
from lanewise.core.contract.rigs import Rig, rig_for
from lanewise.core.contract.rounds import Sequential
from lanewise.core.contract.runner import Runner
from lanewise.core.contract.verdicts import Gate
from lanewise.core.family import families
from tests.support.launches import assert_launches_are_registered, variants_by_rows
from tests.support.suite import models_of

OPERATIONS = [
    pytest.param(contract, operation, id=f"{family.name}-{operation.name}", marks=pytest.mark.family(family.name))
    for family in families()
    for contract in [contract_of(family)]
    for operation in contract.operations
]


def sample(checks):
    """Every gate on the first edge and on the family's last shape of that variant, and the first control.

    The interpreter takes minutes over a kernel with state, so there such a one has only its bounds judged.
    """
    first, controls = checks[0], [check for check in checks if check.fault]
    if first.rig.interpreted and isinstance(first.case, Sequential):
        return [next(check for check in checks if check.gate is Gate.BOUND)]
    cases = [check.case for check in checks if check.case.variants == first.case.variants and not check.fault]
    return [check for check in checks if not check.fault and check.case in (cases[0], cases[-1])] + controls[:1]


def plan_of(contract, operation, config):
    """A GPU is held to all of the contract. Beside the interpreter, the sample is also compiled for a small chip."""
    rig = rig_for(config.getoption("--device"))
    whole, chip = config.getoption("--sweep") or rig.chip, rig.chip
    plan = report.plan_for(contract, [rig, Rig(None, chip)] if chip else [rig])
    if rig.interpreted and not whole:
        plan |= report.plan_for(Contract((), contract.operations), [Rig(None, "sm_86")])
    return {key: checks if whole else sample(checks) for key, checks in plan.items() if key[1] is operation}


@pytest.fixture(scope="module")
def runner(request):
    """Has compiled, all at once, for the tests that were chosen."""
    chosen = [item.callspec.params for item in request.session.items if "operation" in item.fixturenames]
    plans = [plan_of(test["contract"], test["operation"], request.config) for test in chosen]
    with Runner() as runner:
        runner.compile(check for plan in plans for checks in plan.values() for check in checks)
        yield runner


@pytest.mark.interpreter
@pytest.mark.parametrize(("contract", "operation"), OPERATIONS)
def test_the_kernels_pass_every_gate_and_their_controls_do_not(runner, pytestconfig, contract, operation):
    lines = []
    tally = report.run(plan_of(contract, operation, pytestconfig), runner.verdict, lines.append)
    assert tally.passed, "\n".join(lines)


def test_every_control_still_matches_its_kernels_source(family):
    pytest.importorskip("triton")
    for operation in contract_of(family).operations:
        for kernel in (*operation.cpu, *operation.gpu):
            for control in kernel.controls:
                source = altered_source(kernel, control)
                if not in_cuda(kernel, control):
                    compile(source, kernel.module, "exec")


def test_a_model_launches_only_registered_kernels(family, tmp_path):
    models = models_of(family)
    for name, make in models.makers(models.state_variants).items():
        assert_launches_are_registered(family.name, make(tmp_path / name, gguf=True, quant="Q8_0"))


def test_only_tiles_are_compiled_differently_for_another_row_count(family, tmp_path):
    """A stride's alignment picks a block's layout, and with it the order of a sum. Attention has two narrow tiles."""
    pytest.importorskip("triton")
    path = models_of(family).tiny(tmp_path / "tiny", gguf=True, quant="Q8_0")
    one, two, sixteen, seventeen = (
        {variant for variant in variants if variant[0] not in ("_matmul", "_dequantise")}
        for variants in variants_by_rows(family, path, (1, 2, 16, 17)).values()
    )
    assert one
    assert (one, sixteen) == (two, seventeen)
    assert {variant[0] for variant in one ^ sixteen} <= {"_attend"}


def test_a_longer_context_compiles_no_other_kernel_and_so_needs_no_more_shared_memory(family, tmp_path):
    pytest.importorskip("triton")
    path = models_of(family).tiny(tmp_path / "tiny", gguf=True, quant="Q8_0")
    short, long = (variants_by_rows(family, path, (1,), context) for context in (1 << 17, 1 << 20))
    assert short == long
