import importlib.util
import sys
from dataclasses import dataclass

import pytest
import torch
from numba import config

from lanewise.core.kernels.cpu import kernel
from lanewise.core.kernels.cpu.kernel import Kernel

SOURCE = """
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Kernel

def make(constant):
    @inline
    def value():
        return constant + {addend}

    @Kernel
    def put(task, out):
        out[0] = value()

    return put
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Makes a kernel anew from its source. Returns its result, and whether it came from the disk."""
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "example.py"

    def run(constant, addend):
        path.write_text(SOURCE.format(addend=addend))
        kernel._source.cache_clear()
        spec = importlib.util.spec_from_file_location("example", path)
        monkeypatch.setitem(sys.modules, "example", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        put, out = module.make(constant), torch.zeros(1)
        put(out).run()
        (compiled,) = put._compiled.values()
        return out.item(), bool(compiled.cache_hits)

    return run


def test_a_kernel_comes_from_the_disk_only_while_its_source_and_constants_are_the_same(run):
    assert run(1, addend=0) == (1, False)
    assert run(1, addend=0) == (1, True)
    assert run(2, addend=0) == (2, False)
    assert run(1, addend=10) == (11, False)


def test_a_change_to_shared_code_compiles_kernels_again(run, monkeypatch):
    run(1, addend=0)
    monkeypatch.setattr(kernel, "_sources", lambda: ["changed"])
    assert run(1, addend=0) == (1, False)


@dataclass
class Settings:
    table: torch.Tensor
    factor: float
    negate: bool


@Kernel
def look_up(row, settings, column, out):
    out[row] = settings.table[row, column] * (-settings.factor if settings.negate else settings.factor)


def test_arguments_may_be_views_numbers_and_dataclasses():
    table, out = torch.arange(24.0).view(4, 6)[1::2, 2:5], torch.zeros(2)
    call = look_up(Settings(table, 0.5, True), 2, out)
    call.run(0)
    call.run(1)
    assert torch.equal(out, table[:, 2] * -0.5)


def test_a_tensor_with_gaps_in_its_last_axis_is_refused():
    with pytest.raises(ValueError, match="not dense"):
        look_up(Settings(torch.zeros(4, 6).T, 1.0, False), 0, torch.zeros(6))
