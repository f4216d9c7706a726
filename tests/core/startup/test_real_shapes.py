"""The plan's arithmetic for published models, on weights that have shapes but no values."""

import pytest
import torch

from lanewise.core.family import open_synthetic
from lanewise.core.model import weight_bytes
from lanewise.core.options import Options
from lanewise.core.startup import assembly
from lanewise.core.weights.formats import Stored
from lanewise.core.weights.matrices import Packed
from lanewise.core.weights.quantise import FORMAT_OF_BITS

META, GIB = torch.device("meta"), 2**30
H100_CONTEXT = 648 << 20
SMALL_CARD = {
    "synthetic": "qwen35-27b",
    "synthetic_drafter": "qwen35-27b-dflash",
    "drafter_bits": 4,
    "drafter_context": 4096,
}


class PlannedError(Exception):
    """Ends a start before anything would run."""


@pytest.fixture
def planned(monkeypatch):
    """The limits on a card of so many GiB, and the bytes of tables and of experts that leave it."""
    pytest.importorskip("triton")
    from lanewise.core.kernels.gpu import GpuOps
    from lanewise.core.kernels.gpu.launch import Chip

    class Weightless(GpuOps):
        """Only formats with blocks of 256 grow as they are repacked, and by less than this."""

        def _pack(self, stored, experts=1):
            packed.append(plane := blank(int(stored.data.nbytes * 1.03 ** (stored.format.block == 256)))[:, None, None])
            return Packed(stored.format, stored.rows, stored.columns, (plane,))

        def free_bytes(self):
            return self.room - weight_bytes(packed) + sum(self.spill.nbytes(moved=True))

    def blank(count):
        return torch.empty(count, dtype=torch.uint8, device=META)

    def narrowed(stored, bits, device):
        form = FORMAT_OF_BITS[bits]
        return Stored(form, blank(stored.rows * form.row_bytes(stored.columns)).view(stored.rows, -1))

    def stop(stages, limits, *taps):
        raise PlannedError(limits, *ops.spill.nbytes(moved=True))

    def plan(gib, **options):
        ops.room = int(gib * GIB) - H100_CONTEXT
        with pytest.raises(PlannedError) as found:
            assembly.assemble(Options(**options))
        return found.value.args

    ops, packed = Weightless(META, Chip(ptx=90, processors=132, shared_bytes=227 << 10)), []
    monkeypatch.setattr(
        type(open_synthetic("laguna-xs", META)), "_read", lambda own, name: blank(own.info(name).nbytes)
    )
    monkeypatch.setattr("lanewise.core.kernels.ops.narrowed", narrowed)
    monkeypatch.setattr("lanewise.core.kernels.spill.pinned", lambda tensor: tensor)
    monkeypatch.setattr("lanewise.core.kernels.spill.host_bytes", lambda: 64 * GIB)
    monkeypatch.setattr("lanewise.core.startup.placement.ops_for", lambda device, flag: ops)
    monkeypatch.setattr(assembly, "Runner", stop)
    return plan


def test_the_65b_and_its_drafter_fill_an_h100_with_the_longest_context_that_costs_no_speed(planned):
    ripple = {"synthetic": "ripple-65b-nvfp4", "synthetic_drafter": "ripple-65b-dflash2"}
    limits, *moved = planned(78.6, **ripple)
    assert (limits.rows, moved) == (2048, [0, 0])
    assert 65536 < limits.context <= limits.cache_tokens < limits.context + 256


def test_the_27b_gets_its_own_context_on_an_h100_and_room_for_more_than_one(planned):
    limits, *moved = planned(78.6, synthetic="qwen35-27b", synthetic_drafter="qwen35-27b-dflash")
    assert (limits.context, limits.rows, moved) == (262_144, 2048, [0, 0])
    assert limits.cache_tokens > 2 * limits.context


def test_a_small_model_gets_its_own_context_but_not_the_whole_card(planned):
    limits, *_ = planned(78.6, synthetic="qwen35-0.8b")
    assert limits.context == 262_144 <= limits.cache_tokens < 2 * limits.context


def test_a_small_card_gives_up_speed_for_the_context_that_an_agent_needs_and_no_more(planned):
    limits, tables, _ = planned(22, **SMALL_CARD, parallel=2)
    assert (limits.context, bool(tables)) == (32768, True)


def test_a_card_that_holds_less_than_that_gets_what_fits(planned):
    limits, *_ = planned(20, synthetic="qwen35-27b")
    assert 1024 < limits.context < 32768


@pytest.mark.parametrize("parallel", [1, 2])
def test_the_27b_and_its_drafter_serve_32k_in_22_gib(planned, parallel):
    limits, tables, _ = planned(22, **SMALL_CARD, context=32768, parallel=parallel)
    assert limits.cache_tokens >= 32768
    assert tables


def test_a_mixture_keeps_its_wide_rounds_and_most_of_its_experts_in_16_gib(planned):
    limits, _, experts = planned(16, synthetic="laguna-xs")
    assert limits.rows == 2048
    assert 3 * GIB < experts < 8 * GIB
