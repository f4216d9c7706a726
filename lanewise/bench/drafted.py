"""Plain against drafted decoding of the same requests."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lanewise.bench.simulation import SimulatedDrafter
from lanewise.bench.workloads import advance, prompts_first
from lanewise.core.drafters.blocks import MaskedDrafter
from lanewise.core.drafters.network_drafter import NetworkDrafter
from lanewise.core.errors import GenerationError, SetupError
from lanewise.core.lanes.loop import Lanes
from lanewise.core.messages.request import Request

Row = dict[str, Any]


@dataclass
class Tally:
    """Of the rounds in which every stream was decoding."""

    seconds: float = 0.0
    tokens: int = 0
    windows: int = 0
    rows: int = 0
    replies: dict[int, list[int]] = field(default_factory=dict)  # whole, by stream id

    def run(self, lanes: Lanes, requests: Mapping[int, Request], cold: bool = True) -> "Tally":
        if lanes.cache and cold:
            lanes.cache.clear()
        widths: list[int] = []
        for stream_id, request in requests.items():
            lanes.submit(stream_id, request)
            self.replies[stream_id] = []
        while lanes.busy:
            widths.clear()
            start = time.perf_counter()
            updates = advance(lanes, lambda stream, window, _: widths.extend([len(window.tokens)] * stream.decoding))
            if len(widths) == len(requests):
                self.seconds += time.perf_counter() - start
                self.tokens += sum(len(update.tokens) for update in updates)
                self.windows, self.rows = self.windows + len(widths), self.rows + sum(widths)
            for update in updates:
                self.replies[update.stream_id] += update.tokens
        return self

    @property
    def speed(self) -> float:
        if not self.tokens:
            raise SetupError("the replies were too short to time; raise --tokens")
        return self.tokens / self.seconds

    def beside(self, plain: "Tally") -> Row:
        if any(reply != plain.replies[stream_id] for stream_id, reply in self.replies.items()):
            raise GenerationError("a drafted reply differs from the plain one; run lanewise verify")
        return {
            "plain_tok_per_s": round(plain.speed, 1),
            "drafted_tok_per_s": round(self.speed, 1),
            "ratio": round(self.speed / plain.speed, 2),
            "rows_a_stream": round(self.rows / self.windows, 1),
            "tokens_a_round": round(self.tokens / self.windows, 2),
        }


def simulated(
    lanes: Lanes, requests: Sequence[Request], counts: Sequence[int], survivals: Sequence[float], repeats: int
) -> Iterator[Row]:
    """Every repeat of every count decodes the first requests, whose plain replies are the same in any company."""
    *free, real = lanes.scheduler.drafters
    if not isinstance(real, MaskedDrafter):
        raise SetupError("--survival needs a block drafter, such as --synthetic-drafter qwen35-27b-dflash")
    for streams in counts:
        chosen = dict(enumerate(requests[:streams]))
        undrafted = {stream_id: replace(request, draft=False) for stream_id, request in chosen.items()}
        plain = Tally().run(prompts_first(lanes, ()), undrafted)
        for survival in survivals:
            drafter = SimulatedDrafter(real, list(plain.replies.values()), survival, lanes.summary.vocab)
            together, drafted = prompts_first(lanes, [*free, drafter]), Tally()
            for repeat in range(repeats):
                drafted.run(together, chosen, cold=not repeat)  # prompts are not timed, and may be long
            yield {"streams": streams, "survival": survival, **drafted.beside(plain)}


def on_prompts(lanes: Lanes, kinds: Mapping[str, Sequence[Request]], budgets: Sequence[int]) -> Iterator[Row]:
    """One stream at a time. Each request runs plain and then at every budget, so that noise falls on all alike."""
    followers = [drafter for drafter in lanes.scheduler.drafters if isinstance(drafter, NetworkDrafter)]
    for kind, requests in kinds.items():
        plain, drafted = Tally(), {budget: Tally() for budget in (budgets if followers else budgets[:1])}
        for stream_id, request in enumerate(requests):
            plain.run(lanes, {stream_id: replace(request, draft=False)})
            for budget, tally in drafted.items():
                for network_drafter in followers:
                    network_drafter.budget = budget
                tally.run(lanes, {stream_id: request})
        for budget, tally in drafted.items():
            yield {"kind": kind, **({"budget": budget} if followers else {}), **tally.beside(plain)}
