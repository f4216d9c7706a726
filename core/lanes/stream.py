"""A request in flight."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lanewise.core.errors import GenerationError, allocating
from lanewise.core.images.processor import Frame, ImageProcessor
from lanewise.core.lanes.backoff import DraftBackoff
from lanewise.core.lanes.guide import Guide
from lanewise.core.lanes.infill import InfillText, draw_infill
from lanewise.core.lanes.runner import Outcome
from lanewise.core.lanes.window import Targets, Window
from lanewise.core.memory.prefixes import Allocations, needs_snapshot
from lanewise.core.messages.request import Finish, FinishReason, Request, Update
from lanewise.core.messages.stats import Lane
from lanewise.core.text.replies.reply import ReplyText
from lanewise.core.text.tokenizer import Tokenizer


class Stream:
    """A request in flight: its tokens so far, and the state that has been allocated for them.

    While it is paused, it keeps its reply but no state.
    """

    def __init__(
        self,
        stream_id: int,
        request: Request,
        limit: int,
        guide: Guide,
        tokenizer: Tokenizer | None,
        processor: ImageProcessor | None = None,
    ) -> None:
        self.id, self.request = stream_id, request
        self.limit = limit  # the most tokens that it can come to hold
        self.prompt = request.keyed(request.prompt)
        self.offsets = _offsets(request, processor) if processor and request.frames else None
        self.tokens = [
            *request.prompt,
            *request.given,
        ]  # then the reply; those past the allocation's length are pending
        self.unscored = request.score_from or len(request.prompt)  # the first prompt token that has yet to be scored
        self.drafting = request.drafting
        self.backoff = DraftBackoff()
        self.guide = guide
        self.cached_tokens: int | None = None  # as its first update tells
        self._unheard = request.given  # by the guide and the text
        self._tokenizer = tokenizer
        self._text = (
            InfillText(tokenizer, request, request.infill)
            if request.infill
            else ReplyText(tokenizer, request.stop, request.ends, request.min_tokens)
        )
        self._stop_ids = {
            *request.stop_token_ids,
            *(tokenizer.stop_ids if tokenizer and not request.ignore_eos else ()),
        }
        self._rounds = self._drafted = self._accepted = 0

    def start(self, allocations: Allocations, checkpoints: set[int]) -> None:
        """Run on these allocations, from the length that they have."""
        self.allocations, self.allocation = allocations, next(iter(allocations.values()))  # the first is the target's
        self.resumed = self.allocation.length  # tokens that came from the cache
        self.preset = len(self.tokens)  # read in chunks, and not drawn
        self.checkpoints = checkpoints  # lengths at which the cache keeps its state; none if it is not cached
        self.halts = needs_snapshot(allocations)  # at each checkpoint
        self.encoded: list[Tensor] = []  # the rows of the first frames ahead, as the encoder gives them for a round

    def reserve(self, tokens: int) -> bool:
        """Reserve so many tokens in every pool, or all up to its limit. False if a pool lacks them."""
        if (more := min(tokens, self.limit) - self.allocation.reserved_tokens) <= 0:
            return True
        if not all(pool.has_tokens(more) for pool in self.allocations):
            return False
        for pool, allocation in self.allocations.items():
            pool.reserve(allocation, more)
        return True

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.allocation.length

    @property
    def frames_ahead(self) -> Sequence[Frame]:
        """Those that it has yet to read to their ends."""
        frames = self.request.frames
        return frames[bisect_right(frames, self.allocation.length, key=lambda frame: frame.stop) :]

    @property
    def readable(self) -> int:
        """The pending tokens before any frame whose rows it lacks."""
        lacking = self.frames_ahead[len(self.encoded) :]
        return max(lacking[0].start - self.allocation.length, 0) if lacking else self.pending

    @property
    def decoding(self) -> bool:
        return len(self.tokens) > self.preset

    @property
    def takes_any_draw(self) -> bool:
        """Whether none of its tokens can be drawn again, or chosen on the host."""
        request = self.request
        early = len(self.tokens) - len(self.prompt) < request.min_tokens
        return not (early or request.infill or self.guide.restricts)

    @property
    def max_tokens_left(self) -> int:
        return self.limit - len(self.tokens)

    @property
    def lane(self) -> Lane:
        return Lane(self.id, len(self.prompt), self._cached, self.allocation.length, self._drafted, self._accepted)

    @property
    def _cached(self) -> int:
        """Tokens of the prompt that its first round did not have to compute."""
        return min(self.resumed, len(self.prompt)) if self.cached_tokens is None else self.cached_tokens

    def chunk(self, rows: int) -> Window:
        """The next rows of the prompt."""
        start, rows = self.allocation.length, min(rows, self.readable)
        tokens = self.tokens[
            start : min(
                [start + rows, *(checkpoint for checkpoint in self.checkpoints if self.halts and checkpoint > start)]
            )
        ]
        draws = len(tokens) == self.pending and self.max_tokens_left > 0
        images = [
            (max(frame.start - start, 0), own[max(start - frame.start, 0) : start + len(tokens) - frame.start])
            for frame, own in zip(self.frames_ahead, self.encoded, strict=False)
            if frame.start < start + len(tokens)
        ]
        outputs = len(tokens) if self.request.logits else int(draws)
        window = Window(self.allocation, tokens, outputs=outputs, images=images, offsets=self.offsets)
        if scored := self.request.prompt[self.unscored : start + len(tokens) + 1]:
            return replace(window, targets=Targets(scored, self.unscored - 1 - start, self.request.prompt_logprobs))
        return window

    def take(self, window: Window, outcome: Outcome) -> tuple[Update, int]:
        """Extend the reply by what the round verified, up to its end. Also returns the last row to commit."""
        update, root = Update(self.id), window.certain - 1
        if self.cached_tokens is None:
            update.cached_tokens = self.cached_tokens = self._cached
        if window.targets.tokens:
            self._report_scores(outcome, update)
        if self.request.logits:
            _report_logits(outcome, update)
        if not self.max_tokens_left and window.certain == self.pending and not update.error:
            update.finish = self._finish("length")
        if self.request.logits or update.error or not window.outputs:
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

    def _report_scores(self, outcome: Outcome, update: Update) -> None:
        for score in outcome.scores:
            if not score.logprob < math.inf:
                update.error = f"the model's logits are not finite after token {self.unscored}"
                return
            update.prompt_scores.append(score)
            self.unscored += 1

    def _emit(self, outcome: Outcome, output: int, update: Update) -> None:
        if self._unheard:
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
        if ends_turn or self._text.stopped or not self.max_tokens_left:
            update.text += self._text.flush()
            update.finish = self._finish("stop" if ends_turn or self._text.stopped else "length")

    def _recall(self) -> None:
        """Bring the guide and the text to where the given tokens left them, with the same text held back."""
        for token in self._unheard:
            self.guide.push(token)
            self._text.push(token)
        self._unheard = ()

    def _draw(self, outcome: Outcome, output: int) -> int:
        """The token at an output, drawn again under a mask only if the free draw is not allowed."""
        token, early = outcome.tokens[output], len(self.tokens) - len(self.prompt) < self.request.min_tokens
        if token >= 0 and self.request.infill and self.request.infill.cautious and self._tokenizer:
            sampling, position = self.request.sampling, len(self.tokens) - 1
            top = outcome.top_logprobs(output, sampling.top_k)
            outcome.choose(output, draw_infill(top, sampling, position, self._tokenizer.piece, self._stop_ids))
        elif token >= 0 and ((early and token in self._stop_ids) or not self.guide.allows(token)):
            allowed = self.guide.allowed(outcome.logits.shape[1])
            outcome.draw_again(output, self._without_stops(allowed) if early else allowed)
        if outcome.tokens[output] < 0:
            raise GenerationError(f"the model's logits are not finite after token {len(self.tokens)}")
        return outcome.tokens[output]

    def _without_stops(self, allowed: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The mask without its stop tokens, unless a grammar allows nothing else."""
        others = allowed.copy()
        others[[token for token in self._stop_ids if 0 <= token < len(others)]] = False
        return others if others.any() else allowed

    def _finish(self, reason: FinishReason) -> Finish:
        counts = self._rounds, self._drafted, self._accepted, self._cached, self.guide.reasoning_tokens
        return Finish(reason, *counts, self._text.stopped if self._text.stopped in self.request.stop else None)


def _offsets(request: Request, processor: ImageProcessor) -> NDArray[np.int32] | None:
    """From each token's index to its three positions, and last those of the reply. None if they are all the same."""
    frames, behind = request.frames, 0
    offsets = np.zeros((frames[-1].stop + 1, 3), np.int32)
    for frame, following in zip(frames, [*(frame.start for frame in frames[1:]), len(offsets)], strict=True):
        if (places := processor.places(frame.picture.height, frame.picture.width)) is None:
            return None
        offsets[frame.start : frame.stop] = places - np.arange(frame.tokens)[:, None] - behind
        behind += frame.tokens - int(places.max()) - 1
        offsets[frame.stop : following] = -behind
    return offsets


def _report_logits(outcome: Outcome, update: Update) -> None:
    try:
        with allocating():
            update.logits = outcome.logits.to("cpu", copy=True).numpy()
    except GenerationError as error:
        update.error = str(error)
