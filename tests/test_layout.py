"""How the parts of the source may depend on each other, and how the family suite is shared out."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

from lanewise.core.family import families

ROOT = Path(__file__).resolve().parents[1]
PARTS = {"core": ["lanewise.core"], "server": ["lanewise.core", "lanewise.server"]} | {
    f"families/{file.parent.name}": ["lanewise.core", f"lanewise.families.{file.parent.name}"]
    for file in sorted(ROOT.glob("families/*/__init__.py"))
}


def strays(source, package, allowed):
    """What a module of this package imports from Lanewise, anywhere in it, beyond what is allowed."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    ours = [name for name in names if name.partition(".")[0] in ("lanewise", "core", "server", "families", "tests")]
    return [name for name in ours if not any(f"{name}.".startswith(f"{part}.") for part in allowed)]


def collected(*arguments):
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", *arguments]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    return {line for line in lines if "::" in line}


@pytest.mark.parametrize("part", PARTS)
def test_imports_run_one_way(part):
    for file in (ROOT / part).rglob("*.py"):
        package = ".".join(["lanewise", *file.parent.relative_to(ROOT).parts])
        assert not strays(file.read_text("utf-8"), package, PARTS[part]), file


@pytest.mark.parametrize(
    "line",
    [
        "import lanewise.server.app",
        "from lanewise import Engine",
        "from lanewise.families import llama",
        "from ..qwen35.forward import Block",
        "def late():\n    from lanewise.commands import flags",
    ],
)
def test_an_import_that_runs_the_wrong_way_is_found(line):
    assert strays(line, "lanewise.families.qwen3", ["lanewise.core", "lanewise.families.qwen3"])


def test_a_familys_folder_brings_its_share_of_the_generic_suite_and_no_other():
    tests, others = collected("tests/families/llama"), [f.name for f in families() if f.name != "llama"]
    files = {test.partition("::")[0].removeprefix("tests/families/") for test in tests}
    assert {"llama/test_loader.py", "test_parity.py", "test_equalities.py"} <= files
    assert all("llama" in test and not any(name in test for name in others) for test in tests)
