"""A request in flight."""

from collections.abc import Container

from lanewise.core.lanes.duty import Duty
from lanewise.core.lanes.request import Finish, FinishReason, Request, Update
from lanewise.core.lanes.runner import Outcome
from lanewise.core.lanes.window import Window
from lanewise.core.state.store import Seat
from lanewise.core.text.reply import ReplyText


class Stream:
    def __init__(self, stream_id: int, request: Request, seat: Seat, text: ReplyText, stop_ids: Container[int]) -> None:
        self.id, self.request, self.seat = stream_id, request, seat
        self.tokens = list(request.prompt)  # then the reply; those past the seat's length are pending
        self.drafting = request.draft and not request.score
        self.duty = Duty()
        self._text = text
        self._stop_ids = () if request.ignore_eos else stop_ids
        self._rounds = self._drafted = self._accepted = 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.seat.length

    @property
    def decoding(self) -> bool:
        return len(self.tokens) > len(self.request.prompt)

    @property
    def room(self) -> int:
        """Tokens that the reply may still take."""
        return self.seat.room - len(self.tokens)

    def chunk(self, rows: int) -> Window:
        """The next rows of the prompt."""
        tokens = self.tokens[self.seat.length : self.seat.length + rows]
        return Window(self.seat, tokens, outputs=len(tokens) if self.request.score else int(rows >= self.pending))

    def take(self, window: Window, outcome: Outcome) -> tuple[Update, int]:
        """Extend the reply by what the round verified, up to its end. Also returns the last row to commit."""
        update, root = Update(self.id), window.certain - 1
        if self.request.score:
            update.logits = outcome.logits.to("cpu", copy=True).numpy()
            if window.certain == self.pending:
                update.finish = self._finish("length")
        if self.request.score or not window.outputs:
            return update, root

        self._rounds += 1
        self._drafted += len(window.draft_parents)
        for row in window.verify(outcome.tokens):
            self._accepted += row != root
            self._emit(outcome, row - root, update)
            if update.finish or update.error:
                break
        return update, row

    def _emit(self, outcome: Outcome, output: int, update: Update) -> None:
        token = outcome.tokens[output]
        if token < 0:
            update.error = f"the model's logits are not finite after token {len(self.tokens)}"
            return
        self.tokens.append(token)
        update.tokens.append(token)
        update.logprobs.append(outcome.logprobs[output])
        if self.request.top_logprobs:
            update.top_logprobs.append(outcome.top_logprobs(output, self.request.top_logprobs))
        ends_turn = token in self._stop_ids
        if not ends_turn:
            update.text += self._text.push(token)
        if ends_turn or self._text.stopped or not self.room:
            update.text += self._text.flush()
            update.finish = self._finish("stop" if ends_turn or self._text.stopped else "length")

    def _finish(self, reason: FinishReason) -> Finish:
        return Finish(reason, self._rounds, self._drafted, self._accepted)
