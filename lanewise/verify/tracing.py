"""Runs real lanes under a chosen policy and order of arrival, and notes the logits of their rows."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lanewise.core.lanes.costs import FREE_ROWS, Costs
from lanewise.core.lanes.drafts import Drafter
from lanewise.core.lanes.loop import Lanes
from lanewise.core.lanes.runner import Outcome
from lanewise.core.lanes.scheduler import Scheduler
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.messages.request import Finish, Request, Sampling

Context = tuple[int, ...]  # the tokens that a row's logits follow, its own included


@dataclass
class Trace:
    """What one request came to."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # of the prompt's tokens that were scored, then the reply's
    finish: Finish | None = None
    error: str | None = None
    logits: dict[Context, Tensor] = field(default_factory=dict, repr=False)  # on the host

    @property
    def sequence(self) -> Context:
        return (*self.request.prompt, *self.tokens)


class _Untimed(Scheduler):
    """Learns nothing from the clock, so that a busy machine cannot rest a drafter, and leave it unchecked."""

    def _ahead_pays(self, streams: Iterable[Stream]) -> bool:
        return True

    def finish(self, windows: Mapping[Stream, Window]) -> None:
        pass


def rescheduled(
    lanes: Lanes, drafters: Sequence[Drafter] = (), rows: int | None = None, cached: bool = False, serving: bool = False
) -> Lanes:
    """The same model and state under another policy: every draft that fits, and prompt chunks of so many rows."""
    limits = lanes.runner.limits
    rows = min(rows or limits.rows, limits.rows)
    limits = replace(limits, rows=rows, mixed_rows=min(rows, limits.mixed_rows))
    scheduler = _Untimed(limits, drafters, Costs(FREE_ROWS), choice_rows=lanes.runner.choice_rows)
    return Lanes(lanes.runner, scheduler, lanes.tokenizer, lanes.summary, lanes.cache if cached else None, serving)


def trace(
    lanes: Lanes,
    requests: Sequence[Request],
    arrivals: Sequence[int] = (),
    only: Container[Context] | None = None,
    pauses: Container[int] = (),
) -> list[Trace]:
    """Run requests to their ends, with their places as ids.

    Each joins in the round that `arrivals` gives it, or else in the first. `only` limits the rows that are kept.
    All running streams are paused after each round in `pauses`.
    """
    traces = [Trace(request) for request in requests]

    def observe(stream: Stream, window: Window, outcome: Outcome) -> None:
        committed, size = stream.tokens[: stream.allocation.length], len(window.tokens)
        for output, row in enumerate(range(size - window.outputs, size)):
            context = (*committed, *(window.tokens[index] for index in window.path(row)))
            if only is None or context in only:
                traces[stream.id].logits[context] = outcome.logits[output].to("cpu", copy=True)

    due, round_ = dict(enumerate(arrivals or [0] * len(requests))), 0
    while due or lanes.busy:
        for index in [index for index, arrival in due.items() if arrival <= round_]:
            lanes.submit(index, requests[index])
            del due[index]
        for update in lanes.advance(observe):
            found = traces[update.stream_id]
            found.tokens += update.tokens
            found.logprobs += [score.logprob for score in update.prompt_scores] + update.logprobs
            found.finish, found.error = update.finish, update.error
        for lane in reversed(lanes.stats().lanes) if round_ in pauses else ():
            lanes.pause(lane.stream_id)
        round_ += 1
    return traces


def solo(lanes: Lanes, requests: Sequence[Request]) -> list[Trace]:
    """Plain decoding, one request at a time: what every other way must equal."""
    return [trace(rescheduled(lanes), [request])[0] for request in requests]


def scoring(tokens: Sequence[int]) -> Request:
    """A request for the logits after each of these tokens, from reading them as a prompt."""
    return Request(tuple(tokens), Sampling(0), logits=True)


def shared_rows(got: Trace, plain: Trace) -> list[Context]:
    """The rows of a plain reply that another run must have too: all but those inside a prompt that gave no logits."""
    return [context for context in plain.logits if got.request.logits or len(context) >= len(got.request.prompt)]


def difference(got: Trace, plain: Trace) -> str | None:
    """Where a run first departs from a plain one, if it does. Its prompt may include part of the plain reply."""
    for context in shared_rows(got, plain):
        if context not in got.logits:
            return got.error or f"no row follows the first {len(context)} tokens of the plain run"
        if not torch.equal(got.logits[context], plain.logits[context]):
            gap = (got.logits[context] - plain.logits[context]).abs().max()
            return f"the logits after {len(context)} tokens differ, by up to {gap:.2g}"
    if got.sequence != plain.sequence:
        return got.error or "the same logits gave other tokens"
    if (first := got.request.score_from) and got.logprobs != plain.logprobs[first - len(plain.request.prompt) :]:
        return got.error or "scoring gave other logprobs than generating"
    if got.logprobs != plain.logprobs[len(plain.logprobs) - len(got.logprobs) :]:
        return "the same logits gave other logprobs"
    return None
