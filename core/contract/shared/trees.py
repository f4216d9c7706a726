"""Growing drafts' trees on a GPU, and laying them out. The reference for both is what the host does in other rounds."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import Expected
from lanewise.core.contract.cases import Inputs, Rowwise
from lanewise.core.contract.registry import Control, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.drafters.candidates import EDGES, WIDTH, candidates, chances_of, likeliest_paths
from lanewise.core.drafters.growth import TreeSettings, grow
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Ops
from lanewise.core.lanes.batch import Batch
from lanewise.core.lanes.drafts import chosen_branches, with_drafts
from lanewise.core.lanes.tree_rows import MOST_NODES, Choice
from lanewise.core.lanes.window import Window
from lanewise.core.memory.pool import Allocation
from lanewise.core.messages.request import Sampling
from lanewise.core.state.limits import Limits

_LEVEL_STEPS = 128  # of one factor of a chance: nearly all for the exp of scores and noise that reach about 20


def grown_on_host(found: Tensor, guesses: int, settings: Sequence[TreeSettings], budget: int) -> Tensor:
    """What `grow` gives, in float64."""
    trees = []
    for index, ((sampling, position), deepest, trust) in enumerate(settings):
        ranked = candidates(found[index * guesses :], [(sampling, position + depth) for depth in range(guesses)])
        nodes = likeliest_paths(ranked, chances_of(ranked, trust), budget, deepest)
        parents = {child: number for number, node in enumerate(nodes) for child in node.children}
        trees.append([(node.chance, node.token, parents[node]) for node in nodes[1:]])
    return torch.tensor(trees, dtype=torch.float64).mT


def windows_on_host(roots: Sequence[Window], choice: Choice) -> list[Window]:
    """What `Batch.fill_on_device` makes of these windows."""
    kept = chosen_branches(choice.trees.cpu().numpy(), choice.drafts)
    return [with_drafts(root, branches) for root, branches in zip(roots, kept, strict=True)]


@dataclass(frozen=True)
class Grow(Rowwise):
    """A row is one stream's block. Its inputs are the same on every device, as a near tie may fall either way."""

    guesses: int
    budget: int = MOST_NODES

    def ways(self, rig: Rig) -> tuple[int, ...]:
        return 6, 1, 2

    def make(self, values: Values) -> Inputs:
        rng, shape = np.random.default_rng(0), (values.count, self.guesses, WIDTH)
        sharpness = rng.choice([1, 3, 6], (values.count, 1, 1))
        scores = values.plant(torch.tensor(sharpness * rng.normal(size=shape), dtype=torch.float32))
        tokens = torch.tensor(rng.integers(0, 30_000, shape) * WIDTH + np.arange(WIDTH), dtype=torch.float32)
        found = torch.stack([scores, tokens], 2)
        return Inputs((found.to(values.device), torch.arange(values.count, device=values.device)))

    def launch(self, ops: Ops, shared: None, found: Tensor, streams: Tensor) -> Tensor:
        return grow(ops, found.flatten(0, 1).contiguous(), self.guesses, _settings(streams), self.budget)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        found, streams = inputs.rows
        trees = grown_on_host(found.flatten(0, 1), self.guesses, _settings(streams), self.budget).to(found.device)
        errors = torch.zeros_like(trees)
        errors[:, 0] = trees[:, 0] * bounds.steps(float(_LEVEL_STEPS * min(self.guesses, self.budget))) + bounds.FLUSHED
        return Expected(trees.flatten(1), errors.flatten(1))


def _settings(streams: Tensor) -> list[TreeSettings]:
    """Greedy and sampled, shallow and deep. Their trust falls in places, which gives siblings equal chances."""
    return [
        TreeSettings(
            (Sampling(-(7**stream), stream % 2 * 0.9), 1000 * stream),
            2 if stream % 3 == 2 else MOST_NODES,
            np.random.default_rng(stream).uniform(0.3, 1.7, len(EDGES) + 1),
        )
        for stream in streams.tolist()
    ]


@dataclass(frozen=True)
class LayOut(Rowwise):
    """A row is the seed of a whole round. Its result is the layout, with each row's path in place of the lineages."""

    streams: int
    drafts: int
    nodes: int = MOST_NODES
    reach: int = 3

    def has(self, gate: Gate) -> bool:
        return gate not in (Gate.SUMS, Gate.NON_FINITE)

    def ways(self, rig: Rig) -> tuple[int, ...]:
        return 4, 1

    def make(self, values: Values) -> Inputs:
        return Inputs((torch.arange(values.count, device=values.device),))

    def launch(self, ops: Ops, shared: None, seeds: Tensor) -> Tensor:
        layouts = []
        for seed in seeds.tolist():
            (batch := self._batch(ops)).fill_on_device(ops, *self._round(ops, seed))
            layouts.append(_digest(batch.layout))
        return torch.stack(layouts)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        rounds = (windows_on_host(*self._round(rig.ops, seed)) for seed in inputs.rows[0].tolist())
        return bounds.exact(torch.stack([_digest(self._batch(rig.ops).fill(windows).layout) for windows in rounds]))

    def _batch(self, ops: Ops) -> Batch:
        rows = self.streams + self.drafts + 2
        return Batch(
            rows, rows, Limits(self.streams, 0, 0, rows, self.drafts, self.nodes, rows), self.reach, ops.device
        )

    def _round(self, ops: Ops, seed: int) -> tuple[list[Window], Choice]:
        """Chains, bushes and trees between them. Many chances are equal, and some are 0."""
        rng, roots, trees = random.Random(seed), [], []
        for slot in rng.sample(range(self.streams), self.streams):
            allocation = Allocation(slot, 0, length=rng.randrange(5000), behind=rng.randrange(4))
            roots.append(Window(allocation, [rng.randrange(250_000)], outputs=1))
            chances = sorted((rng.randrange(9) / 8 * rng.choice((1, 0.3)) for _ in range(self.nodes)), reverse=True)
            back = (1, 2, 5, self.nodes)[(seed + slot) % 4]
            parents = [max(node - rng.randrange(back), 0) for node in range(self.nodes)]
            trees.append([chances, rng.sample(range(250_000), self.nodes), parents])
        return roots, Choice(torch.tensor(trees, dtype=torch.float32, device=ops.device), self.drafts)


def _digest(layout: Layout) -> Tensor:
    levels = torch.arange(MOST_NODES + 1, device=layout.depths.device).minimum(layout.depths[:, None])
    paths = layout.ancestors[layout.lineages[:, None] + levels]
    vectors = (getattr(layout, field.name) for field in fields(layout) if field.name not in ("lineages", "ancestors"))
    return torch.cat([paths.flatten(), *vectors]).float()


GROW = Operation(
    "grow",
    edges=[Grow(15), Grow(2), Grow(40, 7)],
    gpu=[
        kernel(
            "lanewise.core.drafters.growth.gpu",
            "_grow",
            Control(Gate.BOUND, "gives every row the first one's noise", "position + row", "position + 0 * row"),
            Control(Gate.BOUND, "gives ties to the last", "(127 - order)", "order"),
        )
    ],
)
LAY_OUT = Operation(
    "lay_out",
    edges=[LayOut(5, 43), LayOut(1, 31), LayOut(3, 2, reach=0), LayOut(3, 21, nodes=7, reach=0)],
    gpu=[
        kernel(
            "lanewise.core.lanes.tree_rows.gpu",
            "_lay_out",
            Control(Gate.BOUND, "passes over a tie", "<= spare", "< spare"),
            Control(Gate.BOUND, "shares the streams' ancestors", "stream + before * longest_path", "stream"),
        )
    ],
)
