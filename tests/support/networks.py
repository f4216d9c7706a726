"""Drives a target or a drafter's network through rounds by hand, with no runner or drafter around it."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lanewise.core.drafters.models import BlockNetwork, DrafterSettings
from lanewise.core.family import family_of
from lanewise.core.kernels.ops import Ops
from lanewise.core.lanes.batch import Batch
from lanewise.core.lanes.window import Window
from lanewise.core.memory.extents import reach_of
from lanewise.core.memory.pool import Allocation, StatePool
from lanewise.core.model import Model
from lanewise.core.state.kinds import Kind
from lanewise.core.state.limits import Limits
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.source import open_checkpoint

LIMITS = Limits(streams=3, context=320, cache_tokens=960, rows=320, drafts=16, depth=8, outputs=320)
PADDING = 2  # rows past the live ones, in every round


class Stage:
    """A pool whose unwritten entries are NaN, and the rounds that fill it."""

    def __init__(self, ops: Ops, kinds: Sequence[Kind]) -> None:
        self.ops, self._reach, self._pool = ops, reach_of(kinds), StatePool(kinds, LIMITS, ops)
        self.pools = self._pool.layer_pools
        for pool in self.pools.values():
            pool.data.fill_(torch.nan if pool.data.is_floating_point() else -1)

    def allocation(self) -> Allocation:
        return self._pool.open(LIMITS.context)

    def lay_out(self, *windows: Window):
        rows, outputs = sum(len(window.tokens) for window in windows), sum(window.outputs for window in windows)
        batch = Batch(rows + PADDING, outputs, LIMITS, self._reach, self.ops.device)
        self._rows = batch.fill(windows)
        return batch.layout

    def padded(self, *rows: Tensor) -> Tensor:
        """Each window's rows, then the round's padding, on the device."""
        return torch.cat([*rows, rows[0].new_zeros(PADDING, *rows[0].shape[1:])]).to(self.ops.device)

    def commit(self) -> None:
        """The certain rows of the last round."""
        self._pool.commit([self._rows.path(window, window.certain - 1) for window in self._rows.windows])


class Pair:
    """A loaded target, and its family's ways to load a drafter."""

    def __init__(self, source: Path | Checkpoint, ops: Ops) -> None:
        self._checkpoint = _opened(source)
        self._family = family_of(self._checkpoint)
        self.target = self._family.load(self._checkpoint, ops)

    def drafter(self, source: Path | Checkpoint, bits=None, **settings):
        with self.target.ops.narrowing(bits):
            return self._family.load_drafter(_opened(source), self.target, DrafterSettings(**settings))

    def built_in(self, bits=None):
        with self.target.ops.narrowing(bits):
            return self._family.load_built_in_drafter(self._checkpoint, self.target, DrafterSettings())


def tapped(model: Model, tokens: Sequence[int], taps: Sequence[int]) -> Tensor:
    """The residuals after these layers, side by side."""
    stage = Stage(model.ops, model.state)
    layout = stage.lay_out(Window(stage.allocation(), tokens))
    residuals = [model.embed(layout)]
    for index in range(len(model.blocks)):
        residuals.append(model.layer(index, residuals[-1], layout, stage.pools))
    return torch.cat([model.residual(residuals[1 + tap])[: len(tokens)] for tap in taps], 1)


def guesses(network: BlockNetwork, contexts: Sequence[Tensor], anchors: Sequence[int], chunk: int = 50) -> Tensor:
    """[streams, block size - 1, vocab] after each stream's features. The streams share every round."""
    stage = Stage(network.ops, network.state)
    allocations = {stage.allocation(): context for context in contexts}
    while parts := {
        allocation: part for allocation, rows in allocations.items() if len(part := rows[allocation.length :][:chunk])
    }:
        layout = stage.lay_out(*(Window(allocation, [0] * len(part)) for allocation, part in parts.items()))
        network.remember(network.features(stage.padded(*parts.values())), layout, stage.pools)
        stage.commit()
    masks = [network.mask_token] * (network.block_size - 1)
    blocks = [
        Window(allocation, [anchor, *masks], outputs=len(masks))
        for allocation, anchor in zip(allocations, anchors, strict=True)
    ]
    return network.guess(stage.lay_out(*blocks), stage.pools).cpu().view(len(blocks), len(masks), -1)


def assert_close(ops: Ops, logits: Tensor, expected: Tensor) -> None:
    """Within 1e-3 in float32. A GPU multiplies in halves, and may err as much as rounding to bfloat16 does."""
    assert logits.shape == expected.shape
    errors = logits.cpu().double() - expected
    assert errors.abs().max() < 1e-3 if ops.kind == "cpu" else errors.square().mean().sqrt() < 0.016


def _opened(source: Path | Checkpoint) -> Checkpoint:
    return source if isinstance(source, Checkpoint) else open_checkpoint(str(source))
