"""Lets the device choose rows where the target runs on a CPU, and makes a random drafter's trees right."""

import random
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from lanewise.core.contract.shared.trees import grown_on_host, windows_on_host
from lanewise.core.drafters import blocks
from lanewise.core.kernels.staging import Download
from lanewise.core.lanes.batch import Batch


@contextmanager
def as_on_a_gpu(lanes, device):
    """The two kernels run in the interpreter, or else their references do."""
    runner, drafter = lanes.runner, lanes.scheduler.drafters[-1]
    with ExitStack() as stack:
        if device != "cuda":
            stack.enter_context(patch.object(drafter, "_works_ahead", True))
            stack.enter_context(patch.object(runner, "choice_rows", runner.limits.rows))
            stack.enter_context(patch.object(Download, "arrived", False))
            for each in _interpreted() if device == "interpreter" else _references():
                stack.enter_context(each)
        yield


def _interpreted():
    from lanewise.core.contract.standins import interpreted_ops

    grow, fill = blocks.grow, Batch.fill_on_device
    yield patch.object(blocks, "grow", lambda _, *others: grow(interpreted_ops(), *others))
    yield patch.object(Batch, "fill_on_device", lambda batch, _, *others: fill(batch, interpreted_ops(), *others))


def _references():
    yield patch.object(blocks, "grow", lambda _, *others: grown_on_host(*others).float())
    yield patch.object(Batch, "fill_on_device", lambda batch, _, *others: batch.fill(windows_on_host(*others)))


@contextmanager
def made_right(drafter, replies):
    """A random path of each tree on the device gets the reply's tokens. Yields the streams of each such round."""
    propose, rng, rounds = drafter.propose_on_device, random.Random(0), []

    def proposing(depths):
        if (trees := propose(depths)) is None:
            return None
        rounds.append(len(depths))
        for tree, stream in zip(trees, depths, strict=True):
            parents, node, path = tree[2].int().tolist(), rng.randint(1, tree.shape[1]), []
            while node:
                path, node = [node - 1, *path], parents[node - 1]
            truth = replies[stream.id][len(stream.tokens) - len(stream.request.prompt) :][: len(path)]
            tree[1, path[: len(truth)]] = torch.tensor(truth, dtype=trees.dtype, device=trees.device)
        return trees

    with patch.object(drafter, "propose_on_device", proposing):
        yield rounds
