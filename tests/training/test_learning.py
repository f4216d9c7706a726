"""The trainer computes what the engine's drafter does, from the taps that the engine's drafter gets."""

from contextlib import closing
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lanewise.bench.acceptance import acceptance
from lanewise.bench.drafted import Tally
from lanewise.core.drafters.training import loss, trainer
from lanewise.core.drafters.training.folder import DrafterFolder, History, locked
from lanewise.core.drafters.training.loss import NO_LABEL, loss_and_gradient
from lanewise.core.drafters.training.samples import SampleStore
from lanewise.core.drafters.training.tables import rows_of
from lanewise.core.drafters.training.trainer import Trainer
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.startup.drafter import load_network
from lanewise.core.startup.training import TrainingTarget
from lanewise.core.weights.source import open_checkpoint
from lanewise.training.writer import Writer
from tests.families.qwen35.drafters import tiny_dflash
from tests.families.qwen35.models import tiny_qwen35
from tests.support.kernels import randn
from tests.support.models import random_tokens
from tests.support.networks import assert_close, guesses, tapped
from tests.support.training import cycling_target, run

YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096}}


@pytest.fixture(scope="module")
def options(tmp_path_factory, device):
    return Options(str(tiny_qwen35(tmp_path_factory.mktemp("target"))), device=device, parallel=3, context=256)


def loaded(options, start=None):
    target = TrainingTarget(options, lambda line: None)
    return target, target.load(start)


def filled(recipe, device, lengths=(70, 33)):
    """A store of random samples with prompts of 5 tokens, whose taps differ in size as a real model's do."""
    store, sizes = SampleStore(200, recipe.feature_width, device), randn(recipe.feature_width).mul(2).exp()
    for length in lengths:
        rows = store.write((sizes * randn(length - 1, recipe.feature_width, seed=length)).to(device))
        store.add(random_tokens(length, length), rows, reply_start=5)
    return store


@pytest.mark.parametrize(
    "start",
    [None, {}, {"is_causal": True}, {"is_causal": False, "form": "llama.cpp"}, YARN],
    ids=["new", "sliding-then-full", "causal", "gguf", "yarn"],
)
def test_the_trainers_forward_is_that_of_the_engines_drafter_on_its_folder(options, tmp_path, monkeypatch, start):
    monkeypatch.setattr(trainer, "compute_type", lambda ops: torch.float32)
    checkpoint = None if start is None else open_checkpoint(str(tiny_dflash(tmp_path / "start", **start)))
    target, recipe = loaded(options, checkpoint)
    recipe, model = replace(recipe, sequences=3, anchors=4), target.model
    if start is None:
        recipe = replace(recipe, config=replace(recipe.config, window=20))
    store, rng = filled(recipe, model.ops.device), np.random.default_rng(0)
    learner = Trainer(model, recipe, store.tap_sizes(), checkpoint and target.weights_of(checkpoint, recipe.sizes))
    for _ in range(3 * (start is None)):
        learner.step(store.batch(recipe, rng), 0.5)
    with locked(tmp_path / "out") as descriptor:
        folder = DrafterFolder(tmp_path / "out", descriptor, target.name, None)
        folder.save(recipe.sizes, recipe.config, learner.weights(), History())

    saved, batch = open_checkpoint(str(folder.path)), store.batch(recipe, rng)
    networks = [load_network(options, each, target.checkpoint, model, None) for each in (saved, checkpoint) if each]
    learner = Trainer(model, recipe, store.tap_sizes(), target.weights_of(saved, recipe.sizes))  # rounded as saved
    logits = learner.hidden(batch).detach() @ rows_of(model, model.output, torch.arange(model.vocab)).T
    for network in networks:
        for block in range(recipe.anchors):
            contexts = [own[:end].float() for own, end in zip(batch.features, batch.anchors[:, block], strict=True)]
            found = guesses(network, [each.cpu() for each in contexts], batch.inputs[:, block, 0].tolist())
            assert_close(model.ops, found, logits[:, block].cpu())


def test_a_block_starts_at_a_reply_token_and_its_labels_are_the_tokens_after_it(options):
    recipe = replace(loaded(options)[1], sequences=1, anchors=12)
    batch = filled(recipe, torch.device("cpu"), [15]).batch(recipe, np.random.default_rng(0))
    tokens = random_tokens(15, 15) + [NO_LABEL] * 8
    assert sorted(batch.anchors[0, :9].tolist()) == list(range(5, 14))
    for anchor, inputs, labels in zip(batch.anchors[0, :9], batch.inputs[0], batch.labels[0], strict=False):
        assert inputs.tolist() == [tokens[anchor]] + [recipe.config.mask_token] * 7
        assert labels.tolist() == tokens[anchor + 1 : anchor + 8]
    assert (batch.labels[0, 9:] == NO_LABEL).all()


def test_the_loss_in_slices_has_autograds_gradient(monkeypatch):
    monkeypatch.setattr(loss, "SLICE_LOGITS", 2 * 3 * 11)
    hidden, head = randn(5, 3, 16).requires_grad_(), randn(11, 16, seed=1) / 4
    labels = torch.tensor([[1, 2, 3], [4, NO_LABEL, NO_LABEL], [0, 0, 10], [NO_LABEL] * 3, [7, 8, NO_LABEL]])
    entropies = torch.nn.functional.cross_entropy((hidden @ head.T).mT, labels, ignore_index=NO_LABEL, reduction="none")
    smoothed, weights = 0.5 + 0.5 * (-entropies.detach()).exp(), torch.zeros(5, 3)
    for block, row in (labels != NO_LABEL).nonzero():
        weights[block, : row + 1] += smoothed[block, : row + 1].prod()
    (expected := (weights * entropies).sum() / weights.sum()).backward()
    torch.testing.assert_close(loss_and_gradient(hidden.detach(), labels, head), (expected.detach(), hidden.grad))


def test_a_step_reads_no_value_from_the_device(options):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            called.add(operation.overloadpacket.__name__)
            return operation(*arguments, **keywords or {})

    (target, recipe), called = loaded(options), set()
    store = filled(recipe, target.model.ops.device)
    learner = Trainer(target.model, recipe, store.tap_sizes())
    with Watch():
        learner.step(store.batch(recipe, np.random.default_rng(0)), 0.5)
    assert "_fused_adamw_" in called
    assert not called & {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal"}


def test_samples_hold_their_own_taps_through_shared_prefixes_pauses_and_evictions(options):
    target, recipe = loaded(options)
    recipe = replace(recipe, reply_tokens=12, config=replace(recipe.config, window=16, pattern=(True, True)))
    workshop, shared = target.workshop(recipe, 200), random_tokens(150)
    store, lanes = workshop.store, workshop.lanes
    store.capacity = 6 * recipe.longest

    def request(index):
        prompt = (*shared[: (0, 130, 150)[index % 3]], *random_tokens(4, index))
        return Request(prompt, Sampling(index), checkpoints=(100, 149))

    writer = Writer(workshop, map(request, count()))
    for turn in range(60):
        writer.advance()
        if turn % 7 == 6 and lanes.stats().lanes:
            lanes.pause(lanes.stats().lanes[0].stream_id)
    writer.finish()
    totals, prompts = lanes.stats().totals, {(own := request(index).prompt)[-16:]: own for index in range(30)}
    assert min(store.overflowed, totals.cached_tokens, totals.pauses, len(store.samples) > 4)
    for sample in store.samples:
        tokens = sample.tokens.tolist()
        whole = [*prompts[tuple(tokens[: sample.reply_start])], *tokens[sample.reply_start :]]
        expected = tapped(target.model, whole[:-1], recipe.config.taps)[1 - len(tokens) :]
        assert torch.equal(store._taps[sample.rows], expected.bfloat16())


def test_a_target_with_a_learnable_pattern_is_served_with_most_drafts_accepted(tmp_path, device):
    target, tokens_a_round = cycling_target(tmp_path / "target"), {}
    for name, ticks in (("hardly", 8), ("well", 600)):
        run(target, tmp_path / name, ticks, device, parallel=8, context=37)
        options = Options(str(target), drafter=str(tmp_path / name), device=device, parallel=1, context=37)
        with closing(assemble(options)) as lanes:
            greedy = Sampling(0, temperature=0)
            starts = Tally().run(lanes, {first: Request((first,), greedy, 8) for first in range(4)}).replies.values()
            requests = [Request(tuple(start), greedy, 25) for start in starts]  # prompts that follow the pattern
            (row,) = acceptance(lanes, {"cycle": requests}, ["full chains"])
        tokens_a_round[name] = row["tokens_a_round"]
    assert tokens_a_round["hardly"] < 1.5
    assert tokens_a_round["well"] > 6
