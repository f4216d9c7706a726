"""The round loop. Every token of every request comes from `Lanes.advance`."""

from collections.abc import Callable

from lanewise.core.lanes.planner import Planner
from lanewise.core.lanes.request import Request, Update
from lanewise.core.lanes.runner import Outcome, Runner
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.summary import Summary
from lanewise.core.lanes.window import Window
from lanewise.core.text.reply import ReplyText
from lanewise.core.text.tokenizer import Tokenizer

Observer = Callable[[Stream, Window, Outcome], None]


class Lanes:
    """For one thread. Requests join and leave between rounds."""

    def __init__(self, runner: Runner, planner: Planner, tokenizer: Tokenizer | None, summary: Summary) -> None:
        self.runner, self.planner, self.tokenizer, self.summary = runner, planner, tokenizer, summary
        self.observer: Observer | None = None  # sees every window's logits, before its stream moves on
        self._waiting: dict[int, Request] = {}
        self._streams: dict[int, Stream] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._streams)

    def submit(self, stream_id: int, request: Request) -> None:
        """Queue a request that has passed its `check`."""
        self._waiting[stream_id] = request

    def cancel(self, stream_id: int) -> None:
        self._waiting.pop(stream_id, None)
        if stream_id in self._streams:
            self._close(self._streams[stream_id])

    def advance(self) -> list[Update]:
        """Run one round: a token or more for every decoding stream, for one pass over the weights."""
        self._admit()
        windows = self.planner.plan(list(self._streams.values()))
        if not windows:
            return []
        outcomes = self.runner.run(list(windows.values()))

        updates, last_rows = [], {}
        for (stream, window), outcome in zip(windows.items(), outcomes, strict=True):
            if self.observer:
                self.observer(stream, window, outcome)
            update, last_rows[window] = stream.take(window, outcome)
            self.runner.sampler.count(stream.seat.slot, update.tokens)
            updates.append(update)
        paths = dict(zip(windows, self.runner.commit(last_rows), strict=True))

        for update in updates:
            if update.finish or update.error:
                self.cancel(update.stream_id)
        going_on = {stream: kept for stream, kept in paths.items() if stream.id in self._streams and stream.drafting}
        for drafter in self.planner.drafters:
            drafter.absorb(going_on, outcomes[0].forward.taps)
        self.planner.finish(windows)
        return [update for update in updates if update.tokens or update.error or update.logits is not None]

    def _admit(self) -> None:
        """First come, first served: a long request is not starved by short ones that would fit sooner."""
        for stream_id, request in list(self._waiting.items()):
            reply = 0 if request.score else request.max_tokens or self.summary.context
            tokens = min(len(request.prompt) + reply, self.summary.context)
            if not self.runner.store.has_room(tokens):
                return
            del self._waiting[stream_id]
            seat = self.runner.open(tokens, request.sampling, request.prompt)
            text, stop_ids = ReplyText(self.tokenizer, request.stop), self.tokenizer.stop_ids if self.tokenizer else ()
            stream = self._streams[stream_id] = Stream(stream_id, request, seat, text, stop_ids)
            for drafter in self.planner.drafters if stream.drafting else ():
                drafter.open(stream)

    def _close(self, stream: Stream) -> None:
        del self._streams[stream.id]
        self.runner.store.close(stream.seat)
        for drafter in self.planner.drafters if stream.drafting else ():
            drafter.close(stream)
