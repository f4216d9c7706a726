"""The base of all drafters that run a network."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from lanewise.core.drafters.candidates import WIDTH, Candidates, Confidence, best_first
from lanewise.core.drafters.models import DraftNetwork
from lanewise.core.drafters.short_head import shortened, skipped_by
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import T
from lanewise.core.lanes.drafts import Drafter, Node
from lanewise.core.lanes.graph_runner import GraphRunner
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.memory.extents import reach_of
from lanewise.core.memory.plan import Memory
from lanewise.core.memory.pool import AcceptedPath, Allocation, StatePool
from lanewise.core.memory.workspace import network_memory, wide_buckets
from lanewise.core.model import Model, matrices_of
from lanewise.core.state.limits import Limits

N = TypeVar("N", bound=DraftNetwork)


@dataclass(eq=False)
class DraftState:
    """What the drafter keeps for one stream."""

    allocation: Allocation
    backlog: list[int] = field(default_factory=list)  # the rows of the log that hold its features from its length on
    guessed: tuple[int, Candidates] | None = None  # for the tokens from this index on
    scanned: int = 0  # tokens that were searched for those that a short head skips
    last_rare: float = -math.inf  # the index of the latest such token


@dataclass(frozen=True)
class Passes(Generic[T]):
    """A network's recordings with its whole head, and with its short one. Without such a head they are the same."""

    whole: GraphRunner[T]
    short: GraphRunner[T]

    def warm_up(self) -> None:
        for graph_runner in dict.fromkeys((self.whole, self.short)):
            graph_runner.warm_up()


class NetworkDrafter(Drafter, Generic[N]):
    """A drafter that runs a network, whose state follows the target's.

    It commits only what the target has, and catches up when asked for drafts, so resting costs next to nothing.
    """

    costly = True
    pool: StatePool
    branches = WIDTH
    ranks_tokens: ClassVar[bool] = True  # its recordings end in their `likeliest` tokens, and so may have a short head
    wary_tokens = 256  # after a token that the short head skips, for which a stream has the whole head

    def __init__(self, network: N, limits: Limits, budget: int) -> None:
        self.name, self.taps, self.network, self.budget = network.name, network.taps, network, budget
        self._limits = self.own_limits(network, limits)
        self.pool = StatePool([*network.kept.values()], self._limits, network.ops)
        self._pools = self.pool.pools_as(network.kept)
        self._features = torch.zeros(self._limits.rows, network.feature_width, device=network.ops.device)
        self._backlog_rows = _backlog_rows(limits)
        self._log = self._features.new_empty(self._backlog_rows + limits.rows, network.feature_width)
        self._logged = 0  # rows; some may have been fed already, or were never kept
        self._staged = 0  # rows after those, of the round under way
        self._states: dict[Stream, DraftState] = {}
        self._confidences = Confidence(), Confidence()  # of greedy streams, and of the others
        self._unjudged: list[tuple[Confidence, Candidates, list[int]]] = []  # with the tokens that came
        self._skipped = self._skipped_by(network)
        self._short_network = shortened(network, self._skipped)
        self._graph_runners: list[GraphRunner[Any]] = []
        self._scales = _scales_of(network)  # as its recordings and its short head hold them

    @classmethod
    @abstractmethod
    def own_limits(cls, network: N, limits: Limits) -> Limits:
        """The bounds on the network's rounds, from those on the target's."""

    @classmethod
    def memory(cls, network: N, target: Model, limits: Limits) -> Memory:
        limits = cls.own_limits(network, limits)
        matrices = [matrix for matrix in matrices_of(network) if matrix.rows != target.vocab] or [target.output]
        recorded = sum(limits.recorded_of(target.ops.buckets)) + sum(wide_buckets(target, limits))
        held, passing = 2 * limits.rows + _backlog_rows(limits), 3 * limits.rows + recorded
        features = Memory(4 * held * network.feature_width, 4 * passing * network.feature_width)
        state, kept_logits = [*network.kept.values()], cls.kept_logits(network, limits)
        own = network_memory(network.ops, state, matrices, target.output, limits, kept_logits)
        twice = bool(cls._skipped_by(network)) and not network.ops.shares_scratch
        return features + own + Memory(0, twice * own.held_bytes)

    @classmethod
    def kept_logits(cls, network: N, limits: Limits) -> int:
        """The rows of logits that its recordings keep, under its own limits."""
        buckets = limits.recorded_of(network.ops.buckets)
        return max(buckets) if cls.ranks_tokens and network.ops.shares_scratch else sum(buckets)

    @classmethod
    def _skipped_by(cls, network: N) -> range:
        return skipped_by(network) if cls.ranks_tokens else range(0)

    @abstractmethod
    def warm_up(self) -> None: ...

    def refresh_weights(self) -> None:
        """The tables that it borrows were written in place, but their scales may have changed."""
        if (scales := _scales_of(self.network)) != self._scales:
            self._scales, self._short_network = scales, shortened(self.network, self._skipped)
            for graph_runner in self._graph_runners:
                graph_runner.forget()
            self.warm_up()

    def open(self, stream: Stream) -> None:
        self._states[stream] = DraftState(stream.allocations[self.pool])

    def close(self, stream: Stream) -> None:
        del self._states[stream]

    def stage_taps(self, taps: Mapping[int, Tensor], windows: Mapping[Stream, Window]) -> None:
        for confidence, guesses, actual in self._unjudged:  # whether or not the guesses got rows
            confidence.learn(guesses.along(actual), actual)
        self._unjudged.clear()
        rows = sum(len(window.tokens) for window in windows.values())
        tapped = torch.cat([taps[layer][:rows] for layer in self.taps], 1) if self.taps else self._log[:rows]
        self._take_in(self.network.features(tapped), windows)

    def absorb(self, paths: Mapping[Stream, AcceptedPath], taps: Mapping[int, Tensor]) -> None:
        for stream in paths:
            state = self._states[stream]
            if state.guessed:
                (start, guesses), state.guessed = state.guessed, None
                self._unjudged.append((self._confidence(stream), guesses, stream.tokens[start:]))
        self._keep(paths)

    def _take_in(self, features: Tensor, windows: Mapping[Stream, Window]) -> None:
        """Log the features of all a round's rows."""
        if not any(state.backlog for state in self._states.values()):
            self._logged = 0
        self._staged = len(features)
        self._log[self._logged : self._logged + len(features)] = features

    def _keep(self, paths: Mapping[Stream, AcceptedPath]) -> None:
        """Add the accepted rows, of those that `_take_in` logged, to their streams' backlogs."""
        for stream, kept in paths.items():
            self._states[stream].backlog += [self._logged + row for row in kept.rows]
        self._logged, self._staged = self._logged + self._staged, 0
        if self._logged > self._backlog_rows:
            self._empty_log()

    def _empty_log(self) -> None:
        """Feed the network its backlog. A stream's last row stays, since the next proposal may need its output."""
        self.catch_up({stream: stream.allocation.length - 1 for stream in self._states})
        waiting = [state for state in self._states.values() if state.backlog]
        self._log[: len(waiting)] = _rows_of(self._log, [state.backlog[0] for state in waiting]).clone()
        for row, state in enumerate(waiting):
            state.backlog = [row]
        self._logged = len(waiting)

    def _graph_runner(self, work: Callable[[Layout], T], limits: Limits | None = None) -> GraphRunner[T]:
        graph_runner = GraphRunner(self.network.ops, limits or self._limits, reach_of(self.network.state), work)
        self._graph_runners.append(graph_runner)
        return graph_runner

    def _passes(self, work: Callable[[N, range, Layout], T], limits: Limits | None = None) -> Passes[T]:
        """Recordings of `work` with either head. It takes a network, and the tokens that this one's head skips."""
        whole = self._graph_runner(partial(work, self.network, range(0)), limits)
        if not (skipped := self._skipped):
            return Passes(whole, whole)
        return Passes(whole, self._graph_runner(lambda layout: work(self._short_network, skipped, layout), limits))

    def _pass_for(self, passes: Passes[T], streams: Iterable[Stream]) -> GraphRunner[T]:
        """The pass with the short head, unless one of these streams has lately held a token that it skips."""
        return passes.whole if self._skipped and any(map(self._needs_whole_head, streams)) else passes.short

    def _needs_whole_head(self, stream: Stream) -> bool:
        state, tokens = self._states[stream], stream.tokens
        for index in range(max(state.scanned, len(tokens) - self.wary_tokens), len(tokens)):
            if tokens[index] in self._skipped:
                state.last_rare = index
        state.scanned = len(tokens)
        return len(tokens) - state.last_rare <= self.wary_tokens

    def _feed(
        self, graph_runner: GraphRunner[T], lengths: Mapping[Stream, int], outputs: int = 0
    ) -> Iterator[tuple[list[Stream], T]]:
        """Commit each stream's rows up to a length. Yields each round's result, and the streams that it completed."""
        shift = bool(self.taps)
        while True:
            windows, logged, rows = {}, [], self._limits.rows
            for stream, length in lengths.items():
                state = self._states[stream]
                start, end = state.allocation.length, min(length, state.allocation.length + rows)
                if start < end:
                    tokens = stream.tokens[start + shift : end + shift]
                    windows[stream] = Window(state.allocation, tokens, outputs=outputs * (end == length))
                    logged += state.backlog[: end - start]
                    del state.backlog[: end - start]
                    rows -= end - start
            if not windows:
                return
            self._stage([_rows_of(self._log, logged)] if self.taps else [])
            row_map, result = graph_runner.run(list(windows.values()))
            self.pool.commit([row_map.path(window, window.certain - 1) for window in windows.values()])
            yield [stream for stream, window in windows.items() if window.outputs], result

    def _stage(self, features: Sequence[Tensor]) -> None:
        if features:
            torch.cat(list(features), out=self._features[: sum(map(len, features))])

    def _confidence(self, stream: Stream) -> Confidence:
        return self._confidences[stream.request.sampling.temperature > 0]

    def _tree(self, stream: Stream, guesses: Candidates, depth: int) -> list[Node]:
        self._states[stream].guessed = len(stream.tokens), guesses
        chances = self._confidence(stream).chances(guesses)
        return best_first(guesses, chances[:, : self.branches], self.budget, depth)


def _scales_of(network: DraftNetwork) -> list[float]:
    return [part.scale for matrix in matrices_of(network) for part in matrix.parts]


def _backlog_rows(limits: Limits) -> int:
    """How far all streams together may fall behind."""
    return limits.streams + limits.rows // 2


def _rows_of(x: Tensor, rows: list[int]) -> Tensor:
    if not rows or rows == list(range(rows[0], rows[0] + len(rows))):
        return x[rows[0] : rows[0] + len(rows)] if rows else x[:0]
    return x[torch.tensor(rows).to(x.device, non_blocking=True)]
