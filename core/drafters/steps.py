"""Drafts one token after another: with a smaller model, or with a head that reads the target's residual."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from lanewise.core.drafters.candidates import WIDTH, Candidates, candidates
from lanewise.core.drafters.likeliest import likeliest
from lanewise.core.drafters.models import StepNetwork
from lanewise.core.drafters.network_drafter import NetworkDrafter
from lanewise.core.kernels.layout import Layout
from lanewise.core.lanes.drafts import Node, Prices
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.model import Model
from lanewise.core.state.kinds import Pools
from lanewise.core.state.limits import Limits

_DEPTH = 8
_NEXT_CHANCE = 0.75  # what a guess that has yet to be made is hoped to be worth


@dataclass(frozen=True, eq=False)
class SmallModel(StepNetwork):
    """Any model with the target's vocabulary."""

    model: Model

    def step(self, features: Tensor, layout: Layout, pools: Pools) -> tuple[Tensor, Tensor]:
        x = self.model.embed(layout)
        for index in range(len(self.model.blocks)):
            x = self.model.layer(index, x, layout, pools)
        x = self.ops.take(x, layout.outputs)
        return self.model.head(x), x


@dataclass(eq=False)
class _Chain:
    """One stream's guesses so far."""

    steps: list[Candidates] = field(default_factory=list)
    features: list[Tensor] = field(default_factory=list)
    chance: float = 1.0  # that all the best guesses come
    expected: float = 1.0  # tokens from the round


class StepDrafter(NetworkDrafter[StepNetwork]):
    """Drafts with a network that guesses one token at a time.

    Each further guess runs the guesses so far again, as drafts, so nothing has to be taken back.
    """

    def __init__(self, network: StepNetwork, limits: Limits, budget: int) -> None:
        super().__init__(network, limits, budget)
        self._step = self._passes(self._pass)
        self._step_ms = 0.0

    @classmethod
    def own_limits(cls, network: StepNetwork, limits: Limits) -> Limits:
        drafts = limits.streams * _DEPTH
        return replace(limits, rows=max(limits.rows, drafts), drafts=drafts, depth=_DEPTH, outputs=limits.streams)

    def warm_up(self) -> None:
        self._step.warm_up()

    def propose(self, depths: Mapping[Stream, int], prices: Prices) -> dict[Stream, list[Node]]:
        chains, step = {stream: _Chain() for stream in depths}, self._pass_for(self._step, depths)
        lengths = {stream: len(stream.tokens) - bool(self.taps) for stream in depths}
        for streams, result in self._feed(step, lengths, outputs=1):
            self._extend({stream: chains[stream] for stream in streams}, *result)

        for depth in range(1, min(_DEPTH, self.budget)):
            going = {stream: chain for stream, chain in chains.items() if len(chain.steps) == depth < depths[stream]}
            spent_ms = prices.round_ms + depth * (self._step_ms + len(chains) * prices.row_ms)
            if not (going := self._worth_a_step(going, sum(c.expected for c in chains.values()) / spent_ms, prices)):
                break
            start = time.perf_counter()
            self._stage([row for chain in going.values() for row in chain.features])
            windows = [
                Window(
                    self._states[stream].allocation,
                    [guess.tokens[0, 0] for guess in chain.steps],
                    range(-1, depth - 1),
                    1,
                )
                for stream, chain in going.items()
            ]
            self._extend(going, *step.run(windows)[1])
            elapsed_ms = 1e3 * (time.perf_counter() - start)
            self._step_ms += (0.1 if self._step_ms else 1) * (elapsed_ms - self._step_ms)
        return {stream: self._tree(stream, _joined(chain.steps), _DEPTH) for stream, chain in chains.items()}

    def _pass(self, network: StepNetwork, skipped: range, layout: Layout) -> tuple[Tensor, Tensor]:
        logits, residual = network.step(self._features[: len(layout.tokens)], layout, self._pools)
        return likeliest(network.ops, logits, WIDTH, skipped), residual

    def _worth_a_step(self, chains: dict[Stream, _Chain], tokens_per_ms: float, prices: Prices) -> dict[Stream, _Chain]:
        """The chains whose next guess should pay for its row, if together they should pay for the step."""
        gains = {
            stream: chain.chance * _NEXT_CHANCE - prices.row_ms * tokens_per_ms for stream, chain in chains.items()
        }
        if sum(max(gain, 0) for gain in gains.values()) <= self._step_ms * tokens_per_ms:
            self._step_ms *= 0.99  # or one slow step could end all others for good
            return {}
        return {stream: chains[stream] for stream, gain in gains.items() if gain > 0}

    def _extend(self, chains: Mapping[Stream, _Chain], ranked: Tensor, residual: Tensor) -> None:
        if not chains:
            return
        features = self.network.fed_back(residual[: len(chains)]).clone() if self.taps else None
        draws = [
            (stream.request.sampling, stream.allocation.length + len(chain.steps)) for stream, chain in chains.items()
        ]
        found = candidates(ranked, draws)
        for index, (stream, chain) in enumerate(chains.items()):
            chain.steps.append(found[index : index + 1])
            chain.features += [] if features is None else [features[index : index + 1]]
            chain.chance *= self._confidence(stream).chances(chain.steps[-1])[0, 0]
            chain.expected += chain.chance

    def catch_up(self, lengths: Mapping[Stream, int]) -> None:
        for _ in self._feed(self._step.short, lengths):
            pass


def _joined(steps: list[Candidates]) -> Candidates:
    """Each step was guessed after the first candidate of the one before, and follows that one alone."""
    tokens = np.concatenate([step.tokens for step in steps])
    follows = np.full_like(tokens, len(steps))
    follows[:, 0] = range(1, len(steps) + 1)
    return Candidates(tokens, np.concatenate([step.beliefs for step in steps]), follows)
