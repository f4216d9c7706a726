"""`lanewise contract`: whether the kernels keep their contract here."""

from functools import partial
from importlib.util import find_spec
from typing import Annotated

import typer

from lanewise.core.errors import SetupError

_CHIPS_HELP = "Chips that gate 6 compiles for, such as sm_86 or gfx1151, or all. By default the GPU in use, if any."


def contract(
    family: Annotated[str | None, typer.Argument(help="By default, every family.", metavar="[FAMILY]")] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or interpreter.", metavar="NAME")] = "cpu",
    chips: Annotated[str | None, typer.Option(help=_CHIPS_HELP, metavar="NAME,...")] = None,
    gates: Annotated[str, typer.Option(help="The gates to run.", metavar="N,...")] = "1,2,3,4,5,6",
) -> None:
    """Hold every kernel to six gates, and every gate to planted faults that it must catch."""
    from lanewise.core.contract import report
    from lanewise.core.contract.checks import contract_of
    from lanewise.core.contract.rigs import CHIPS, Rig, rig_for, shared_bytes
    from lanewise.core.contract.runner import Runner
    from lanewise.core.contract.verdicts import Gate
    from lanewise.core.family import families

    known = {found.name: found for found in families()}
    if family is not None and family not in known:
        raise SetupError(f"there is no family {family!r} (available: {', '.join(sorted(known))})")
    if not set(gates.split(",")) <= {str(gate.value) for gate in Gate}:
        raise SetupError(f"--gates must be numbers from 1 to 6 with commas between them, not {gates!r}")
    rig, wanted = rig_for(device), [Gate(int(number)) for number in gates.split(",")]
    named = CHIPS if chips == "all" else chips.split(",") if chips else [rig.chip] if rig.chip else []
    for chip in named:
        shared_bytes(chip)
    if (named or rig.interpreted) and find_spec("triton") is None:
        raise SetupError("the GPU kernels cannot be judged: Triton is not installed")
    if not named and set(wanted) == {Gate.LIMITS}:
        raise SetupError("--gates 6 needs --chips")

    say = partial(print, flush=True)
    if not named:
        say("Gate 6 is not run. --chips names the chips to compile for, and needs no GPU.")
    rigs = [rig, *(Rig(None, chip) for chip in named)]
    plans = {name: report.plan_for(contract_of(known[name]), rigs, wanted) for name in ([family] if family else known)}
    tallies = {}
    with Runner() as runner:
        runner.compile(check for plan in plans.values() for checks in plan.values() for check in checks)
        for name, plan in plans.items():
            say(name)
            tallies[name] = report.run(plan, runner.verdict, lambda line: say(f"  {line}"))
    for name, tally in tallies.items():
        say(tally.summary(name))
    if not all(tally.passed for tally in tallies.values()):
        raise typer.Exit(1)
