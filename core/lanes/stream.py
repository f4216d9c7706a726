"""A request in flight."""

from dataclasses import replace

import numpy as np

from lanewise.core.errors import GenerationError
from lanewise.core.lanes.duty import Duty
from lanewise.core.lanes.guide import Guide
from lanewise.core.lanes.pulse import Lane
from lanewise.core.lanes.request import Finish, FinishReason, Request, Update
from lanewise.core.lanes.runner import Outcome
from lanewise.core.lanes.window import Window
from lanewise.core.shortage import allocating
from lanewise.core.state.prefixes import Seats, needs_snapshot
from lanewise.core.text.reply import ReplyText
from lanewise.core.text.tokenizer import Tokenizer


class Stream:
    def __init__(
        self, stream_id: int, request: Request, seats: Seats, marks: set[int], guide: Guide, tokenizer: Tokenizer | None
    ) -> None:
        self.id, self.request, self.seats = stream_id, request, seats
        self.seat = next(iter(seats.values()))  # the target's
        self.prompt = np.array(request.prompt, np.int32)
        self.tokens = [*request.prompt, *request.given]  # then the reply; those past the seat's length are pending
        self.preset = len(self.tokens)  # read in chunks, and not drawn
        self.marks = marks  # lengths of the prompt at which the cache keeps its state; none if it is not cached
        self.halts = needs_snapshot(seats)  # at each mark
        self.drafting = request.drafting
        self.duty = Duty()
        self.guide = guide
        self.cached_tokens = self.seat.length
        self._text = ReplyText(tokenizer, request.stop + request.ends)
        self._stop_ids = tokenizer.stop_ids if tokenizer and not request.ignore_eos else frozenset()
        self._rounds = self._drafted = self._accepted = 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.seat.length

    @property
    def decoding(self) -> bool:
        return len(self.tokens) > self.preset

    @property
    def room(self) -> int:
        """Tokens that the reply may still take."""
        return self.seat.room - len(self.tokens)

    @property
    def lane(self) -> Lane:
        return Lane(self.id, len(self.prompt), self.cached_tokens, self.seat.length, self._drafted, self._accepted)

    @property
    def rest(self) -> Request:
        """The request that would give the rest of this reply."""
        return replace(self.request, given=tuple(self.tokens[len(self.prompt) :]))

    def chunk(self, rows: int) -> Window:
        """The next rows of the prompt."""
        start = self.seat.length
        tokens = self.tokens[start : min([start + rows, *(mark for mark in self.marks if self.halts and mark > start)])]
        draws = len(tokens) == self.pending and self.room > 0
        return Window(self.seat, tokens, outputs=len(tokens) if self.request.score else int(draws))

    def take(self, window: Window, outcome: Outcome) -> tuple[Update, int]:
        """Extend the reply by what the round verified, up to its end. Also returns the last row to commit."""
        update, root = Update(self.id), window.certain - 1
        if self.seat.length == self.cached_tokens:
            update.cached_tokens = self.cached_tokens
        if self.request.score:
            _report_logits(outcome, update)
        if not self.room and window.certain == self.pending and not update.error:
            update.finish = self._finish("length")
        if self.request.score or not window.outputs:
            return update, root

        self._rounds += 1
        self._drafted += len(window.draft_parents)
        for row in window.verify(outcome.tokens):
            self._accepted += row != root
            try:
                with allocating():
                    self._emit(outcome, row - root, update)
            except GenerationError as error:
                update.error = str(error)
            if update.finish or update.error:
                break
        return update, row

    def _emit(self, outcome: Outcome, output: int, update: Update) -> None:
        if not self.decoding:
            self._recall()
        token = self._draw(outcome, output)
        if self.request.top_logprobs:
            update.top_logprobs.append(outcome.top_logprobs(output, self.request.top_logprobs))
        self.guide.push(token)
        self.tokens.append(token)
        update.tokens.append(token)
        update.logprobs.append(outcome.logprobs[output])
        ends_turn = token in self._stop_ids
        if not ends_turn:
            update.text += self._text.push(token)
        if ends_turn or self._text.stopped or not self.room:
            update.text += self._text.flush()
            update.finish = self._finish("stop" if ends_turn or self._text.stopped else "length")

    def _recall(self) -> None:
        """Bring the guide and the text to where the given tokens left them, with the same text held back."""
        for token in self.request.given:
            self.guide.push(token)
            self._text.push(token)

    def _draw(self, outcome: Outcome, output: int) -> int:
        """The free draw stands if it is allowed. So masks are made only for the accepted path, and seldom there."""
        if outcome.tokens[output] >= 0 and not self.guide.allows(outcome.tokens[output]):
            outcome.draw_again(output, self.guide.allowed(outcome.logits.shape[1]))
        if outcome.tokens[output] < 0:
            raise GenerationError(f"the model's logits are not finite after token {len(self.tokens)}")
        return outcome.tokens[output]

    def _finish(self, reason: FinishReason) -> Finish:
        counts = self._rounds, self._drafted, self._accepted, self.cached_tokens, self.guide.reasoning_tokens
        return Finish(reason, *counts, self._text.stopped if self._text.stopped in self.request.stop else None)


def _report_logits(outcome: Outcome, update: Update) -> None:
    try:
        with allocating():
            update.logits = outcome.logits.to("cpu", copy=True).numpy()
    except GenerationError as error:
        update.error = str(error)
