"""The planned workspace, against what rounds really allocate."""

import weakref
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lanewise.bench.drafted import Tally
from lanewise.core.family import family_of
from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.lanes.runner import Runner
from lanewise.core.lanes.window import Targets, Window
from lanewise.core.memory.plan import Memory, limits_for
from lanewise.core.memory.workspace import stage_memory
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.model import Stage
from lanewise.core.options import Options
from lanewise.core.startup import assembly
from lanewise.core.weights.source import open_checkpoint
from tests.families.gemma3.models import tiny_gemma3
from tests.families.qwen35.drafters import tiny_dflash
from tests.families.qwen35.models import MOE, tiny_qwen35
from tests.support.models import random_tokens

MODELS = {
    "dense": partial(tiny_qwen35, intermediate_size=2048),
    "mixture": partial(tiny_qwen35, **MOE | {"num_experts_per_tok": 8, "moe_intermediate_size": 128}),
    "large vocabulary": partial(tiny_qwen35, vocab_size=32_000),
    "capped logits": partial(tiny_gemma3, vocab_size=32_000),
}


class Allocations(TorchDispatchMode):
    held = peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, given = operation(*args, **kwargs or {}), storages_in((args, kwargs))
        for address, storage in storages_in(result).items():
            if address not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.held += nbytes
        self.peak = max(self.peak, self.held)


def storages_in(value):
    storages = [leaf.untyped_storage() for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    return {storage.data_ptr(): storage for storage in storages}


@pytest.mark.parametrize("name", MODELS)
def test_the_workspace_holds_the_recordings_and_the_widest_scored_round_with_little_to_spare(tmp_path, name):
    checkpoint, ops = open_checkpoint(str(MODELS[name](tmp_path))), CpuOps()
    stage, limits = Stage.whole(family_of(checkpoint).load(checkpoint, ops)), limits_for([ops], 8, 512, 8)
    runner = Runner([stage], limits)
    with Allocations() as allocations:
        runner.warm_up()
        tokens = [0] * limits.rows
        runner.run([Window(runner.pool.open(512), tokens, outputs=limits.outputs, targets=Targets(tokens, 0, 2))])
    assert allocations.peak <= stage_memory(stage, (), limits).workspace_bytes < 2 * allocations.peak


@pytest.mark.parametrize("kind", ["block", "step"])
def test_the_plan_holds_a_target_and_its_drafter_as_they_take_turns(tmp_path, monkeypatch, kind):
    target = tiny_qwen35(tmp_path / "target", vocab_size=32_000)
    drafter = tiny_dflash(tmp_path / "drafter", vocab_size=32_000) if kind == "block" else target
    allocations, plan = Allocations(), assembly._plan
    requests = [Request(tuple(random_tokens(length)), Sampling(0), 12, ignore_eos=True) for length in (400, 9, 30)]
    with ExitStack() as planned:
        monkeypatch.setattr(assembly, "_plan", lambda *given: planned.enter_context(allocations) and plan(*given))
        lanes = assembly.assemble(Options(str(target), drafter=str(drafter), device="cpu", context=512, parallel=3))
        Tally().run(lanes, dict(enumerate(requests)))
    assert allocations.peak <= lanes.summary.state_bytes + lanes.summary.workspace_bytes < 2 * allocations.peak


def test_networks_share_the_memory_that_their_rounds_give_back():
    both = Memory(1, 10, 300) + Memory(2, 20, 100)
    assert (both.state_bytes, both.workspace_bytes) == (3, 330)
