"""Drafts from a smaller model with the target's vocabulary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from lanewise.core.drafters.acceptance import Acceptance
from lanewise.core.lanes.drafts import Drafter, Node, chain
from lanewise.core.lanes.runner import Runner
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.state.store import Kept, Seat

_DEPTH = 8
_PROBE_ROUNDS = 16  # while drafting loses, one guess in so many rounds finds out if it still does


@dataclass(eq=False)
class _Shadow:
    """A stream as the small model knows it."""

    seat: Seat
    counted: int  # tokens that its sampler has seen
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(0.7))
    guessed: list[int] = field(default_factory=list)
    idle_rounds: int = 0


class DraftModel(Drafter):
    """Draws with the stream's own settings and noise, so where the two models agree their samples do too.

    It commits only what the target has. Each further guess runs the guesses so far again, as drafts.
    """

    def __init__(self, name: str, runner: Runner, guess_cost: float) -> None:
        """`guess_cost` is what a guess and its row add to a round, as a share of a plain one."""
        self.name, self.runner, self._guess_cost = name, runner, guess_cost
        self._shadows: dict[Stream, _Shadow] = {}

    def open(self, stream: Stream) -> None:
        seat = self.runner.open(stream.seat.room, stream.request.sampling, stream.request.prompt)
        self._shadows[stream] = _Shadow(seat, len(stream.tokens))

    def close(self, stream: Stream) -> None:
        self.runner.store.close(self._shadows.pop(stream).seat)

    def absorb(self, paths: Mapping[Stream, Kept], taps: Sequence[Tensor]) -> None:
        for stream in paths:
            shadow = self._shadows[stream]
            if shadow.guessed:
                shadow.acceptance.learn(shadow.guessed, stream.tokens[shadow.seat.length :])
                shadow.guessed = []
        self._feed({stream: min(stream.seat.length, len(stream.request.prompt)) for stream in paths})

    def propose(self, depths: Mapping[Stream, int]) -> dict[Stream, list[Node]]:
        most = min(_DEPTH, self.runner.limits.drafts // max(len(depths), 1))
        wanted = {stream: self._depth(self._shadows[stream], min(depth, most)) for stream, depth in depths.items()}
        shadows = {stream: self._shadows[stream] for stream, depth in wanted.items() if depth}
        for stream, shadow in shadows.items():
            self.runner.sampler.count(shadow.seat.slot, stream.tokens[shadow.counted :])
            shadow.counted = len(stream.tokens)

        draws = self._feed({stream: len(stream.tokens) for stream in shadows})
        while draws:
            windows = {}
            for stream, token in draws.items():
                if token >= 0:
                    guessed = shadows[stream].guessed
                    guessed.append(token)
                    if len(guessed) < wanted[stream]:
                        windows[stream] = Window(shadows[stream].seat, guessed, range(-1, len(guessed) - 1), 1)
            outcomes = self.runner.run(list(windows.values())) if windows else []
            draws = {stream: outcome.tokens[0] for stream, outcome in zip(windows, outcomes, strict=True)}
        return {stream: chain(shadow.guessed, shadow.acceptance.rate) for stream, shadow in shadows.items()}

    def _depth(self, shadow: _Shadow, most: int) -> int:
        def speed(depth: int) -> float:
            return sum(shadow.acceptance.rate**step for step in range(depth + 1)) / (1 + depth * self._guess_cost)

        depth = max(range(most + 1), key=speed) or min(most, int(shadow.idle_rounds >= _PROBE_ROUNDS))
        shadow.idle_rounds = 0 if depth else shadow.idle_rounds + 1
        return depth

    def _feed(self, lengths: Mapping[Stream, int]) -> dict[Stream, int]:
        """Commit each stream's tokens up to a length. Returns the draw after those that reach the stream's end."""
        draws: dict[Stream, int] = {}
        while True:
            windows, rows = {}, self.runner.limits.rows
            for stream, length in lengths.items():
                seat = self._shadows[stream].seat
                if tokens := stream.tokens[seat.length : min(length, seat.length + rows)]:
                    windows[stream] = Window(seat, tokens, outputs=int(seat.length + len(tokens) == len(stream.tokens)))
                    rows -= len(tokens)
            if not windows:
                return draws
            outcomes = self.runner.run(list(windows.values()))
            self.runner.commit({window: window.certain - 1 for window in windows.values()})
            draws |= {stream: o.tokens[0] for stream, o in zip(windows, outcomes, strict=True) if o.tokens}
