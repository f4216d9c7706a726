"""What all drafters with a network share: state of their own, which follows the target's."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

from lanewise.core.drafters.candidates import Candidates, Confidence, best_first
from lanewise.core.drafters.models import DraftNetwork
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import T
from lanewise.core.lanes.drafts import Drafter, Node
from lanewise.core.lanes.recorder import Recorder
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.model import Model, matrices_of
from lanewise.core.state.limits import Limits
from lanewise.core.state.plan import Memory, network_memory
from lanewise.core.state.store import Kept, Seat, Store, reach_of

N = TypeVar("N", bound=DraftNetwork)

_BACKLOG = 64  # rows that a stream may fall behind by while it is not drafted for


@dataclass(eq=False)
class Shadow:
    """A stream as the network knows it."""

    seat: Seat
    backlog: list[Tensor] = field(default_factory=list)  # features of the rows from the seat's length on
    guessed: tuple[int, Candidates] | None = None  # for the tokens from this index on

    def take(self, rows: int) -> Tensor:
        features = torch.cat(self.backlog) if len(self.backlog) > 1 else self.backlog[0]
        self.backlog = [features[rows:]] if rows < len(features) else []
        return features[:rows]


class Follower(Drafter, Generic[N]):
    """Commits only what the target has. It catches up when asked for drafts, so resting costs next to nothing."""

    costly = True
    chained: bool  # each guess builds on the best one before it

    def __init__(self, network: N, limits: Limits, budget: int) -> None:
        self.name, self.taps, self.network, self.budget = network.name, network.taps, network, budget
        self._limits = self.own_limits(network, limits)
        self._store = Store(network.state, self._limits, network.ops)
        self._features = torch.zeros(self._limits.rows, network.feature_width, device=network.ops.device)
        self._shadows: dict[Stream, Shadow] = {}
        self._confidences = Confidence(), Confidence()  # of greedy streams, and of the others

    @classmethod
    @abstractmethod
    def own_limits(cls, network: N, limits: Limits) -> Limits:
        """The bounds on the network's rounds, from those on the target's."""

    @classmethod
    def memory(cls, network: N, target: Model, limits: Limits) -> Memory:
        limits = cls.own_limits(network, limits)
        matrices = [matrix for matrix in matrices_of(network) if matrix.rows != target.vocab] or [target.output]
        tapped = 3 * limits.rows + sum(target.ops.buckets) + 2 * _BACKLOG * limits.streams
        features = Memory(4 * limits.rows * network.feature_width, 4 * tapped * network.feature_width)
        return features + network_memory(network.ops, network.state, matrices, target.vocab, limits)

    @abstractmethod
    def warm_up(self) -> None: ...

    def open(self, stream: Stream) -> None:
        self._shadows[stream] = Shadow(self._store.open(stream.seat.room))

    def close(self, stream: Stream) -> None:
        self._store.close(self._shadows.pop(stream).seat)

    def absorb(self, paths: Mapping[Stream, Kept], taps: Mapping[int, Tensor]) -> None:
        if self.taps and paths:
            rows = torch.tensor([row for kept in paths.values() for row in kept.rows])
            tapped = torch.cat([taps[layer] for layer in self.taps], 1)
            features = self.network.features(tapped[rows.to(tapped.device, non_blocking=True)])
            sizes = [len(kept.rows) for kept in paths.values()]
            for stream, own in zip(paths, features.split_with_sizes(sizes), strict=True):
                self._shadows[stream].backlog.append(own)
        for stream in paths:
            self._judge(stream)
        # The last row waits for the next proposal, which may need its output.
        behind = {stream: stream.seat.length - 1 for stream in paths}
        if any(length - self._shadows[stream].seat.length > _BACKLOG for stream, length in behind.items()):
            self._catch_up(behind)

    @abstractmethod
    def _catch_up(self, lengths: Mapping[Stream, int]) -> None: ...

    def _recorder(self, work: Callable[[Layout], T], limits: Limits | None = None) -> Recorder[T]:
        return Recorder(self.network.ops, limits or self._limits, reach_of(self.network.state), work)

    def _feed(
        self, recorder: Recorder[T], lengths: Mapping[Stream, int], outputs: int = 0
    ) -> Iterator[tuple[list[Stream], T]]:
        """Commit each stream's rows up to a length. Yields each round's result, and the streams that it completed."""
        shift = bool(self.taps)
        while True:
            windows, features, rows = {}, [], self._limits.rows
            for stream, length in lengths.items():
                shadow = self._shadows[stream]
                start, end = shadow.seat.length, min(length, shadow.seat.length + rows)
                if start < end:
                    tokens = stream.tokens[start + shift : end + shift]
                    windows[stream] = Window(shadow.seat, tokens, outputs=outputs * (end == length))
                    features += [shadow.take(end - start)] if self.taps else []
                    rows -= end - start
            if not windows:
                return
            self._stage(features)
            batch, result = recorder.run(list(windows.values()))
            self._store.commit([batch.kept(window, window.certain - 1) for window in windows.values()])
            yield [stream for stream, window in windows.items() if window.outputs], result

    def _stage(self, features: Sequence[Tensor]) -> None:
        if features:
            torch.cat(list(features), out=self._features[: sum(map(len, features))])

    def _confidence(self, stream: Stream) -> Confidence:
        return self._confidences[stream.request.sampling.temperature > 0]

    def _tree(self, stream: Stream, guesses: Candidates) -> list[Node]:
        self._shadows[stream].guessed = len(stream.tokens), guesses
        chances = self._confidence(stream).chances(guesses)
        return best_first(guesses.tokens.tolist(), chances.tolist(), self.budget, self.chained)

    def _judge(self, stream: Stream) -> None:
        """Learn from the tokens that came, whether or not the guesses got rows."""
        shadow = self._shadows[stream]
        if shadow.guessed:
            (start, guesses), shadow.guessed = shadow.guessed, None
            actual = stream.tokens[start:]
            misses = (
                depth
                for depth, pair in enumerate(zip(actual, guesses.tokens[:, 0], strict=False))
                if pair[0] != pair[1]
            )
            self._confidence(stream).learn(guesses, actual[: next(misses, len(actual)) + 1] if self.chained else actual)
