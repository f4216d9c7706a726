import re
import sys

import pytest

from lanewise.commands import main
from lanewise.core.contract.runner import Runner
from lanewise.core.contract.verdicts import Finding, Verdict


@pytest.fixture
def contract(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["lanewise", "contract", *arguments])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return call


def test_a_run_ends_with_its_summary(contract):
    status, out, _ = contract("llama", "--gates", "4")
    assert status == 0, out
    summary = r"SUMMARY llama: (\d+) kernels, \1 pass, 0 fail; (\d+) controls, \2 red as planted, 0 missed"
    assert re.fullmatch(summary, out.splitlines()[-1])


@pytest.mark.parametrize(("finding", "counts"), [(Finding.HELD, " 0 red as planted"), (Finding.BREACHED, " 0 pass")])
def test_a_missed_control_or_a_failed_kernel_gives_status_1(contract, monkeypatch, finding, counts):
    monkeypatch.setattr(Runner, "verdict", lambda self, check: Verdict(finding))
    status, out, _ = contract("llama")
    assert status == 1
    assert counts in out.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lama"], "there is no family 'lama'"),
        (["--device", "tpu"], "--device must be cpu, cuda or interpreter"),
        (["--chips", "sm_86,voodoo"], "--chips does not know 'voodoo'"),
        (["--gates", "7"], "--gates must be numbers from 1 to 6"),
        (["--gates", "6"], "--gates 6 needs --chips"),
    ],
)
def test_a_wrong_argument_is_refused_in_one_line(contract, arguments, message):
    status, out, err = contract(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
