"""The cap on a GPU's memory, and weights that move to the host."""

import gc
from types import SimpleNamespace

import pytest
import torch

from lanewise import Engine
from lanewise.core.errors import SetupError
from lanewise.core.kernels import card, spill
from lanewise.core.kernels.devices import ops_for
from lanewise.core.memory.plan import Capacity, Memory, choose_streams, plan_memory
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.model import matrices_of
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.startup.fitting import fit
from lanewise.core.weights.matrices import Experts
from lanewise.verify.tracing import difference, solo
from tests.families.deepseek4.models import tiny_deepseek4
from tests.families.laguna.models import tiny_laguna
from tests.families.llama.models import tiny_llama
from tests.support.models import random_tokens

MIB, GIB = 2**20, 2**30
CUDA = torch.device("cuda", 0)


class FakeGpu(SimpleNamespace):
    has_card, name, buckets, runtime_bytes = True, "it", (1, 16, 64, 128, 256), 0
    prompt_rows, mixed_rows, draft_rows = 2048, 512, 128
    streams, exchange = 32, None
    __hash__ = object.__hash__

    def padded(self, rows):
        return next((bucket for bucket in self.buckets if bucket >= rows), rows)


def demand(limits):
    return Memory(limits.cache_tokens * MIB, (limits.rows + min(limits.recorded, 256)) * MIB)


@pytest.mark.parametrize(
    ("free", "tables", "experts", "rows", "recorded"),
    [
        (3304, 0, 0, 2048, 256),
        (3204, 100, 0, 2048, 256),
        (3204, 0, 0, 2048, 64),
        (1600, 0, 9000, 512, 64),
        (1272, 0, 0, 256, 16),
        (1271, 0, 9000, 2048, 64),
    ],
)
def test_tables_leave_first_then_rounds_narrow_and_experts_leave_last(free, tables, experts, rows, recorded):
    capacity = Capacity("it", demand, free * MIB, False, tables * MIB, experts * MIB)
    limits = plan_memory([FakeGpu()], [capacity], 1, 1000, 62)
    assert (limits.rows, min(limits.recorded, 256), limits.cache_tokens) == (rows, recorded, 1000)
    assert limits.streams + limits.drafts + limits.mixed_rows <= limits.rows


@pytest.mark.parametrize(("free", "streams"), [(60, 32), (25, 16), (8, 8), (1, 8)])
def test_a_card_gets_as_many_streams_as_leave_most_of_its_memory_to_the_cache(free, streams):
    capacity = Capacity("it", lambda limits: demand(limits) + Memory(limits.streams * GIB // 4, 0), free * GIB)
    assert choose_streams([FakeGpu()], [capacity], 1000, 0) == streams


def test_the_tightest_device_bounds_the_cache_and_is_named_in_a_refusal():
    def capacities(free):
        return [Capacity("large", demand, 99 * GIB), Capacity("small", demand, free * MIB)]

    assert plan_memory([FakeGpu()], capacities(3804), 4, 1000, 0).cache_tokens == 1500
    with pytest.raises(SetupError, match="on small beside the weights"):
        plan_memory([FakeGpu()], capacities(1000), 4, 1000, 0)


@pytest.mark.parametrize(("integrated", "cache_tokens"), [(False, 4000), (True, 1280)])
def test_a_gpu_without_memory_of_its_own_shares_it_with_the_cpu_and_snapshots(monkeypatch, integrated, cache_tokens):
    monkeypatch.setattr("lanewise.core.startup.fitting.host_bytes", lambda: 16 * GIB)
    gpu = FakeGpu(in_host_memory=integrated, spill=spill.Spill(), free_bytes=lambda: 16 * GIB)
    cpu = FakeGpu(**vars(gpu) | {"has_card": False, "in_host_memory": True})
    options = Options("model", context=1000, parallel=1, snapshot_memory=2)
    assert fit([gpu, cpu], [(gpu, demand), (cpu, demand)], options, 1000, 0, GIB).cache_tokens == cache_tokens


@pytest.fixture
def driver(monkeypatch):
    """A card of 24 GiB with 10 free, of which torch holds 3, in a host with 50 to give."""
    fake = SimpleNamespace(is_integrated=0, multi_processor_count=64, total_memory=24 * GIB, limits=[], settings=[])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: fake)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10 * GIB, 24 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 3 * GIB)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: fake.limits.append(24 * share))
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", fake.settings.append, raising=False)
    monkeypatch.setattr(card, "host_bytes", lambda: 50 * GIB)
    monkeypatch.setattr(card, "_ALLOCATOR_SETTINGS", set())
    return fake


@pytest.mark.parametrize(
    ("integrated", "cap", "free"), [(0, None, 10), (0, 22, 10), (0, 8, 4.5), (0, 2, 0), (1, None, 50), (1, 22, 18.5)]
)
def test_what_is_free_is_within_both_the_cap_and_what_there_is(driver, integrated, cap, free):
    driver.is_integrated = integrated
    own = card.Card(CUDA)
    if cap:
        own.cap(cap * GIB)
    assert own.free_bytes() == free * GIB


def test_what_is_set_aside_for_a_library_comes_out_of_the_cap(driver):
    own = card.Card(CUDA)
    own.cap(8 * GIB + 704 * MIB)
    free = own.free_bytes()
    own.set_aside(GIB)
    assert (driver.limits, own.free_bytes()) == ([8, 7], free - GIB)


def test_the_allocator_is_held_to_the_lowest_cap_that_is_alive(driver):
    first, second = card.Card(CUDA), card.Card(CUDA)
    first.cap(6 * GIB + 704 * MIB)
    second.cap(12 * GIB + 704 * MIB)
    del first, second
    assert driver.limits == [6, 6, 12, 24]
    assert driver.settings == [f"expandable_segments:{on}" for on in (True, True, True, False)]


def test_work_that_runs_out_of_memory_moves_the_least_read_weights_until_it_fits(monkeypatch):
    monkeypatch.setattr(spill, "pinned", torch.ones_like)
    own, owners = spill.Spill(), [FakeGpu(plane=torch.zeros(4)) for _ in range(3)]
    for owner, traffic in zip(owners, (0.5, 0, 0.1), strict=True):
        own.offer(owner, [owner.plane], traffic)

    def moved(needed):
        if sum(own.nbytes(moved=True)) < needed:
            raise torch.OutOfMemoryError
        return [bool(owner.plane.any()) for owner in owners]

    assert own.with_room(lambda: moved(32)) == [False, True, True]
    with monkeypatch.context() as short, pytest.raises(SetupError, match="do not fit in host memory either"):  # noqa: PT012
        short.setattr(spill, "host_bytes", lambda: GIB)
        own.with_room(lambda: moved(48))
    with pytest.raises(torch.OutOfMemoryError):
        own.with_room(lambda: moved(49))


@pytest.mark.parametrize("tiny", [tiny_laguna, tiny_deepseek4])
def test_experts_on_the_host_give_the_same_bits(tiny, tmp_path, device, monkeypatch):
    """The card has room for the plan only once the table and some experts have left it."""
    options = Options(str(tiny(tmp_path)), device=device, context=384, parallel=1, no_drafts=True)
    requests = [Request(tuple(random_tokens(290)), Sampling(0), 8, ignore_eos=True)]
    (plain,), lines, ops, moves = solo(assemble(options), requests), [], ops_for(device), []
    pinned = spill.pinned if device == "cuda" else torch.clone
    monkeypatch.setattr(spill, "pinned", lambda tensor: moves.append(tensor) or pinned(tensor))
    monkeypatch.setattr("lanewise.core.startup.placement.ops_for", lambda name, flag: ops)
    monkeypatch.setattr("lanewise.core.startup.fitting.stage_memory", lambda *given, stages: Memory(0, GIB))
    ops.in_host_memory, ops.runtime_bytes = False, 0
    ops.free_bytes = lambda: GIB - 1 + (len(moves) > 2)

    lanes = assemble(options, lines.append)
    assert difference(*solo(lanes, requests), plain) is None
    stacks = [matrix for matrix in matrices_of(lanes.runner.model) if isinstance(matrix, Experts)]
    moved = [stack for stack in stacks if any(stack.parts[0].tensors[0] is tensor for tensor in moves)]
    assert 0 < len(moved) < len(stacks)
    assert all(stack.used < stack.count and stack.parts[0].tensors[0].is_cpu for stack in moved)
    assert [line.split(" of ")[1].split(" in ")[0] for line in lines if "Keeping" in line] == [
        "embedding table",
        "experts",
    ]


def test_a_cap_without_a_gpu_is_reported(tmp_path):
    lines = []
    assemble(Options(str(tiny_llama(tmp_path)), device="cpu", context=3, gpu_memory=1), lines.append)
    assert "No GPU is in use, so --gpu-memory has nothing to cap" in lines


@pytest.mark.gpu
def test_a_cap_binds_torch_until_the_engine_closes(tmp_path):
    gc.collect()
    torch.cuda.empty_cache()
    path, cap = tiny_llama(tmp_path), torch.cuda.memory_reserved() / GIB + 3
    with Engine(path, device="cuda", context=512, gpu_memory=cap) as engine:
        assert len(engine.generate(random_tokens(300), max_tokens=4, ignore_eos=True).token_ids) == 4
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(3 * GIB, dtype=torch.uint8, device=CUDA)
    assert torch.empty(4 * GIB, dtype=torch.uint8, device=CUDA).is_cuda
