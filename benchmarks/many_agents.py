"""What agents that share a device wait for: first tokens, cache hits, and pace beside a long prompt.

    python benchmarks/many_agents.py --synthetic qwen35-27b

It drives the engine's loop with random tokens, without HTTP and without drafts.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import typer

from lanewise.bench.workloads import Workloads, advance
from lanewise.commands import flags
from lanewise.core.lanes.loop import Lanes
from lanewise.core.messages.request import Request
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble

SHORT, TURN, HEADER, REPLY = 50, 300, 3, 8  # tokens: of a short request, a turn, what opens a reply, and a reply
LONG_ID = -1


class Agents:
    def __init__(self, lanes: Lanes, long: int, history: int, count: int) -> None:
        self.lanes, self.long, self._workloads = lanes, long, Workloads(lanes, 1)
        self.histories = [self._random(history) for _ in range(count)]

    def report(self) -> Iterator[str]:
        yield self.short_beside_long()
        yield self.decoding_beside_long()
        yield self.taking_turns()
        yield f"{len(self.histories)} streams at their depth: {self.decoding(self.histories):,.0f} tok/s"
        common = [(*self.histories[0], *self._random(SHORT)) for _ in self.histories]
        yield f"The same with a common prefix: {self.decoding(common):,.0f} tok/s"

    def short_beside_long(self) -> str:
        """Each short request is sent at the worst moment, just as a round of the long prompt starts."""
        self.lanes.submit(LONG_ID, self._workloads.request(self.long, 1))
        waits = []
        while self.lanes.busy:
            start = time.perf_counter()
            advance(self.lanes)
            self.lanes.submit(0, self._chat(self._random(SHORT), 1))
            self._until_token(0)
            waits.append(1e3 * (time.perf_counter() - start))
        return (
            f"A short request during a prefill of {self.long:,}: {max(waits):,.0f} ms at worst, in {len(waits)} tries"
        )

    def decoding_beside_long(self) -> str:
        self.lanes.submit(0, self._workloads.request(SHORT, self.long))
        self._until_token(0)
        self.lanes.submit(LONG_ID, self._workloads.request(self.long, 1))
        start, tokens = time.perf_counter(), self._until_token(LONG_ID)
        seconds = time.perf_counter() - start
        self.lanes.cancel(0)
        return f"A stream beside that prefill: {tokens / seconds:.1f} tok/s; the prefill: {seconds:.2f} s"

    def taking_turns(self, rounds: int = 3) -> str:
        """Clients send each reply back in other tokens, so a turn must resume from where that began."""
        first = [self.turn(index) for index in range(len(self.histories))]
        later = [self.turn(index) for _ in range(rounds) for index in range(len(first))]
        lost = sum(computed > TURN + HEADER for _, computed in later)
        waits = [ms for ms, _ in later]
        return f"Turns that lost their cache: {lost} of {len(later)}; first token of a turn: {median(waits):.1f} ms"

    def turn(self, index: int) -> tuple[float, int]:
        """The milliseconds to its first token, and the prompt tokens that were computed."""
        prompt = self.histories[index] = (*self.histories[index], *self._random(TURN))
        start, cached = time.perf_counter(), self.lanes.stats().totals.cached_tokens
        self.lanes.submit(0, self._chat(prompt, REPLY))
        self._until_token(0)
        ms = 1e3 * (time.perf_counter() - start)
        while self.lanes.busy:
            advance(self.lanes)
        return ms, len(prompt) - (self.lanes.stats().totals.cached_tokens - cached)

    def decoding(self, prompts: list[tuple[int, ...]], tokens: int = 64) -> float:
        lanes = self._workloads.lanes
        for stream_id, prompt in enumerate(prompts):
            lanes.submit(stream_id, self._chat(prompt, 2 * tokens))
        while sum(bool(update.tokens) for update in advance(lanes)) < len(prompts):
            pass
        start = time.perf_counter()
        for _ in range(tokens):
            advance(lanes)
        seconds = time.perf_counter() - start
        for stream_id in range(len(prompts)):
            lanes.cancel(stream_id)
        return len(prompts) * tokens / seconds

    def _until_token(self, stream_id: int) -> int:
        """The tokens that the other streams got meanwhile."""
        others = 0
        while True:
            updates = advance(self.lanes)
            others += sum(len(update.tokens) for update in updates if update.stream_id != stream_id)
            if any(update.tokens for update in updates if update.stream_id == stream_id):
                return others

    def _chat(self, prompt: tuple[int, ...], tokens: int) -> Request:
        return replace(self._workloads.request(0, tokens), prompt=prompt, checkpoints=(len(prompt) - HEADER,))

    def _random(self, tokens: int) -> tuple[int, ...]:
        return self._workloads.request(tokens, 0).prompt


@flags.takes_model(**flags.NO_DISK)
def main(options: Options, long: int = 32768, history: int = 16384, conversations: int = 8) -> None:
    for line in Agents(assemble(options, print), long, history, conversations).report():
        print(line, flush=True)


if __name__ == "__main__":
    typer.run(main)
