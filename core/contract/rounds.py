"""Cases that keep state: a few streams of rows, driven through rounds of chunks and trees as the runner would."""

import random
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from lanewise.core.contract.bounds import Expected
from lanewise.core.contract.cases import Case, Inputs, Results
from lanewise.core.contract.guards import Lender
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.values import Diet, Values
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Ops
from lanewise.core.lanes.batch import Batch
from lanewise.core.lanes.window import Window
from lanewise.core.memory.extents import reach_of
from lanewise.core.memory.pool import Allocation, StatePool
from lanewise.core.state.kinds import Kind, Pools, Ring, Slot
from lanewise.core.state.limits import Limits

Paths = dict[Window, list[int]]  # which rows of each window are its stream's own

_DRAFTS = 12  # in a tree, at most
_SPOILT = (4,) * 9  # streams for planted values: one for each of three, in each of three inputs


@dataclass(frozen=True, eq=False)
class _Streams(Inputs):
    lengths: Sequence[int] = ()

    @property
    def spans(self) -> list[range]:
        return [range(*ends) for ends in pairwise(accumulate(self.lengths, initial=0))]


class Sequential(Case):
    """A token is the index of a row of the inputs. Trees mix a stream's true next rows with decoys from anywhere."""

    @abstractmethod
    def kinds(self) -> Sequence[Kind]: ...

    @abstractmethod
    def lengths(self, rig: Rig) -> Sequence[int]:
        """Of the streams."""

    @abstractmethod
    def launch(self, ops: Ops, shared: Any, pools: Pools, kinds: Any, layout: Layout, /, *rows: Any) -> Tensor: ...

    @abstractmethod
    def expected_of_stream(self, rig: Rig, inputs: Inputs) -> Expected: ...

    def ways(self, rig: Rig) -> Sequence[int]:
        """Whole streams in one round, and then chunks of up to so many rows."""
        longest = max(self.lengths(rig))
        return (longest, longest - 1) if rig.interpreted else (longest, longest // 2, longest // 6)

    def windows(self, rig: Rig, rng: random.Random, live: Mapping[Allocation, range], way: int, total: int) -> Paths:
        """The next round, from the rows that each stream has ahead of it."""
        if way == self.ways(rig)[0]:
            return dict(chunk(allocation, ahead) for allocation, ahead in live.items())
        return dict(_random_window(rng, allocation, ahead, way, total) for allocation, ahead in live.items())

    def inputs(self, rig: Rig, diet: Diet) -> Inputs:
        lengths = _SPOILT if diet is Diet.NON_FINITE else self.lengths(rig)
        made = self.make(Values(rig, diet, sum(lengths), range(2, sum(lengths), _SPOILT[0])))
        return _Streams(made.rows, made.shared, made.exact, lengths)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        assert isinstance(inputs, _Streams)
        streams = zip(*(tensor.split_with_sizes(list(inputs.lengths)) for tensor in inputs.rows), strict=True)
        parts = [self.expected_of_stream(rig, Inputs(rows, inputs.shared, inputs.exact)) for rows in streams]
        values, errors = torch.cat([part.values for part in parts]), torch.cat([part.errors for part in parts])
        return Expected(values, errors, parts[0].loose)

    def run(self, rig: Rig, inputs: Inputs, way: int, lender: Lender) -> Results:
        assert isinstance(inputs, _Streams)
        rng, kinds, total = random.Random(way), self.kinds(), sum(inputs.lengths)
        limits = _limits(kinds, inputs.lengths, total)
        state = StatePool(kinds, limits, rig.ops)
        for pool in state.layer_pools.values():
            pool.data.fill_(torch.nan if pool.data.is_floating_point() else -1)  # whose bits are a NaN's
        committed = [
            pool.data[pool.base :] for (kind, _), pool in state.layer_pools.items() if not isinstance(kind, Slot)
        ]
        spans = {state.open(len(span) + _DRAFTS): span for span in inputs.spans}

        rows, results = [], []
        while live := {
            allocation: span[allocation.length :] for allocation, span in spans.items() if allocation.length < len(span)
        }:
            paths = self.windows(rig, rng, live, way, total)
            size = sum(len(window.tokens) for window in paths)
            batch = Batch(size + rng.randrange(3), 0, limits, reach_of(kinds), rig.ops.device)
            row_map, layout = batch.fill(list(paths)), batch.layout
            with lender.lend([x[layout.tokens] for x in inputs.rows], inputs.shared, layout, committed) as lent:
                rig.settle()
                out = self.launch(rig.ops, inputs.shared, state.layer_pools, kinds, layout, *lent)
            rows += [window.tokens[row] for window, path in paths.items() for row in path]
            results.append(out[[row for window, path in paths.items() for row in row_map.path(window, path[-1]).rows]])
            state.commit(
                [row_map.path(window, rng.choice(path[window.certain - 1 :])) for window, path in paths.items()]
            )
        picked, order = torch.tensor(rows, device=rig.ops.device).sort(stable=True)
        return Results(picked, torch.cat(results)[order])

    def rehearse(self, rig: Rig) -> None:
        inputs, kinds = self.make(Values(rig, Diet.RANDOM, 1, ())), self.kinds()
        limits = _limits(kinds, self.lengths(rig), max(rig.row_counts))
        state = StatePool(kinds, limits, rig.ops)
        for count in rig.row_counts:
            layout = Batch(count, 0, limits, reach_of(kinds), rig.ops.device).layout
            rows = [x.new_empty(count, *x.shape[1:]) for x in inputs.rows]
            self.launch(rig.ops, inputs.shared, state.layer_pools, kinds, layout, *rows)


def _limits(kinds: Sequence[Kind], lengths: Sequence[int], rows: int) -> Limits:
    """A ring keeps its whole window even in short streams, since its kernels are compiled for that."""
    context = max(max(lengths) + _DRAFTS, *(kind.window if isinstance(kind, Ring) else 0 for kind in kinds))
    drafts = len(lengths) * _DRAFTS
    return Limits(len(lengths), context, sum(lengths) + drafts, rows + drafts + 2, drafts, _DRAFTS, outputs=0)


def chunk(allocation: Allocation, ahead: range) -> tuple[Window, list[int]]:
    return Window(allocation, ahead), list(range(len(ahead)))


def _random_window(
    rng: random.Random, allocation: Allocation, ahead: range, most: int, total: int
) -> tuple[Window, list[int]]:
    """A chunk or a tree, and which of its rows are the stream's own. A chunk leaves room for a tree after it."""
    if not allocation.length or (len(ahead) > _DRAFTS and rng.random() < 0.5):
        return chunk(allocation, ahead[: rng.randint(1, max(min(most, len(ahead) - _DRAFTS), 1))])
    tokens, parents, path = [ahead[0]], [], [0]
    for row in range(1, rng.randint(_DRAFTS // 2, _DRAFTS) + 1):
        if len(path) < len(ahead) and rng.random() < 0.6:
            tokens.append(ahead[len(path)])
            parents.append(path[-1])
            path.append(row)
        else:
            tokens.append(rng.randrange(total))
            parents.append(rng.randrange(row))
    return Window(allocation, tokens, parents), path
