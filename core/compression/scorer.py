"""The small model that scores a long prompt's tokens, between the target's rounds."""

import logging
import time
from collections.abc import Generator, Sequence
from dataclasses import replace

from torch import Tensor

from lanewise.core.compression.reading import ASKERS, LONGEST, peak_bytes, read
from lanewise.core.compression.scoring import Scores
from lanewise.core.errors import GenerationError
from lanewise.core.family import family_of, scorer_family_of
from lanewise.core.kernels.ops import Ops
from lanewise.core.memory.plan import Memory
from lanewise.core.messages.request import Finish, Update
from lanewise.core.messages.summary import Scoring
from lanewise.core.options import Options
from lanewise.core.state.kinds import Pages
from lanewise.core.text.vocabulary import read_vocabulary
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.source import open_checkpoint

logger = logging.getLogger(__name__)

_TURN_S = 0.04  # of scoring between two rounds, and the rest of a step
_BITS = 8


def open_scorer(options: Options) -> Checkpoint | None:
    """The checkpoint of the scorer that the options ask for, if any. It reads no weights."""
    if options.prefill_compression == "off" or not options.prefill_drafter:
        return None
    checkpoint = open_checkpoint(options.prefill_drafter)
    scorer_family_of(checkpoint)
    return checkpoint


class Scorer:
    """Scores prompts on the loop's thread, one at a time, so that only one holds memory."""

    def __init__(self, checkpoint: Checkpoint, ops: Ops, options: Options) -> None:
        family = family_of(checkpoint)
        if (vocabulary := read_vocabulary(checkpoint, family.conventions)) is None:
            raise checkpoint.error("a --prefill-drafter needs a tokenizer, and it has none")
        with ops.narrowing(_BITS):
            model = family.load(checkpoint, ops)
        if not all(isinstance(kind, Pages) for kind in model.state):
            raise checkpoint.error("a model with a sliding window cannot be a --prefill-drafter")
        if len(vocabulary.pieces) > model.vocab:
            raise checkpoint.error(f"its tokenizer has {len(vocabulary.pieces)} tokens, but its weights {model.vocab}")
        self.model, self._bos = replace(model, output=model.embedding), vocabulary.bos  # it makes no logits
        threshold = options.prefill_threshold if options.prefill_compression == "auto" else 0
        self.scoring = Scoring(threshold, options.prefill_keep_ratio, LONGEST, vocabulary.backend.to_str())
        self._readings: dict[int, Generator[None, None, Tensor]] = {}
        self.memory = Memory(0, peak_bytes(self.model))  # beside its weights
        for _ in read(self.model, [0] * ASKERS):  # compiles its kernels
            pass

    @property
    def waiting(self) -> int:
        return len(self._readings)

    def add(self, stream_id: int, tokens: Sequence[int]) -> None:
        self._readings[stream_id] = read(self.model, tokens, self._bos)

    def drop(self, stream_id: int) -> None:
        self._readings.pop(stream_id, None)

    def advance(self) -> list[Update]:
        """Take a turn at the oldest prompt. Returns its one update, if it has ended."""
        if not self._readings:
            return []
        stream_id, reading = next(iter(self._readings.items()))
        try:
            if (scores := self._turn(reading)) is None:
                return []
            update: Update = Scores(stream_id, scores=scores.cpu().numpy(), finish=Finish("length", 0, 0, 0))
        except Exception as error:
            logger.exception("Scoring a prompt failed")
            update = Update(stream_id, error=" ".join(f"scoring the prompt failed: {error}".split()))
        self.drop(stream_id)
        return [update]

    def _turn(self, reading: Generator[None, None, Tensor]) -> Tensor | None:
        end = time.monotonic() + _TURN_S
        try:
            next(reading)
            while time.monotonic() < end:
                next(reading)
        except StopIteration as stop:
            scores: Tensor = stop.value
            if not scores.isfinite().all():
                raise GenerationError("the scores are not finite") from None
            return scores
        self.model.ops.wait()  # or the scheduler would take this work for the next round's
        return None
