"""How the family suite is shared out."""

import subprocess
import sys
from pathlib import Path

from lanewise.core.family import families

ROOT = Path(__file__).resolve().parents[1]


def collected(*arguments):
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", *arguments]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    return {line for line in lines if "::" in line}


def test_a_familys_folder_brings_its_share_of_the_generic_suite_and_no_other():
    tests, others = collected("tests/families/llama"), [f.name for f in families() if f.name != "llama"]
    files = {test.partition("::")[0].removeprefix("tests/families/") for test in tests}
    assert {"llama/test_loader.py", "test_parity.py", "test_equalities.py"} <= files
    assert all("llama" in test and not any(name in test for name in others) for test in tests)
