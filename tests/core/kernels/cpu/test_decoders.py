import numpy as np
import pytest
import torch

from lanewise.core.kernels.cpu import CpuOps, lookups
from lanewise.core.kernels.cpu.host import has_feature
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.vectors import iota, store
from lanewise.core.weights.blocks import IQ4_LEVELS, decode
from lanewise.core.weights.formats import FORMATS, Stored


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
def test_any_bytes_decode_to_exactly_the_weights_that_they_stand_for(form):
    generator, ops = torch.Generator().manual_seed(0), CpuOps()
    stored = Stored(form, torch.randint(256, (128, form.row_bytes(768)), dtype=torch.uint8, generator=generator))
    got, expected = ops.embed(ops.pack(stored), torch.arange(128, dtype=torch.int32)), decode(stored)
    finite = expected.isfinite()
    np.testing.assert_array_equal(got[finite], expected[finite])
    assert not got[~finite].isfinite().any()


@pytest.mark.parametrize("lacking", [("avx512f",), ("avx512f", "ssse3")], ids=" ".join)
def test_a_host_with_fewer_instructions_finds_the_same_levels(monkeypatch, lacking):
    monkeypatch.setattr(lookups, "has_feature", lambda name: name not in lacking and has_feature(name))
    level, out = lookups.level_table(IQ4_LEVELS), torch.empty(32)

    @Kernel
    def look_up(task, first, out):
        store(out, 0, level(iota(32) + (first + len(lacking)) & 15))  # closing over `lacking` makes each a new kernel

    look_up(3, out).run()
    assert out.tolist() == [IQ4_LEVELS[(lane + 3 + len(lacking)) % 16] for lane in range(32)]
