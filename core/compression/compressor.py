"""Shortens a long prompt in the client: what the scorer is to read, and what the target reads afterwards."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import tokenizers
from numpy.typing import NDArray

from lanewise.core.compression.chunks import chunked
from lanewise.core.compression.passages import passages_of
from lanewise.core.compression.selection import essential, ranked
from lanewise.core.errors import too_long
from lanewise.core.messages.request import Request
from lanewise.core.messages.summary import Scoring
from lanewise.core.text.chat import Chat
from lanewise.core.text.prompts.prompt import encode_chat, encode_prompt
from lanewise.core.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class LongRequest(Request):
    """A request whose prompt is still to be shortened. It stays in the client, and never reaches a loop."""

    scorer_tokens: tuple[int, ...]
    longest: int  # that the prompt can be afterwards
    shorten: Callable[[NDArray[np.float32]], Request]  # by the scores of those tokens

    @property
    def prompt_tokens(self) -> int:
        return self.longest


class Compressor:
    """Decides which prompts are shortened, and how. Safe to share between threads."""

    def __init__(self, scoring: Scoring) -> None:
        self._scoring = scoring
        self._reader = tokenizers.Tokenizer.from_str(scoring.tokenizer)
        self._reader.encode_special_tokens = True  # as the text that they are

    def plan(self, tokenizer: Tokenizer, prompt: str | Chat, request: Request) -> LongRequest | None:
        """Plan to shorten a request; None if it stays whole. What is left is bounded before anything is scored."""
        scoring, whole = self._scoring, len(request.prompt)
        if whole < scoring.threshold:
            return None
        passages, rebuild = passages_of(tokenizer, prompt)
        chunks = chunked(self._reader, passages)

        def keeping(kept: NDArray[np.bool_]) -> Request:
            if isinstance(short := rebuild(chunks.spelt(kept)), str):
                had_bos = request.prompt[:1] == (tokenizer.bos,)
                return replace(request, prompt=encode_prompt(tokenizer, short, special_tokens=had_bos))
            encoded = encode_chat(tokenizer, short)
            return replace(request, prompt=encoded.tokens, checkpoints=encoded.checkpoints)

        least = essential(chunks)
        frame, shortest = (len(keeping(kept).prompt) for kept in (~chunks.cuttable, least))
        longest = max(shortest, frame + int(scoring.keep_ratio * (whole - frame)))
        if longest >= whole or least.all():
            return None
        if len(chunks.tokens) > scoring.limit:
            raise too_long("prompt", len(chunks.tokens), scoring.limit)

        def shorten(scores: NDArray[np.float32]) -> Request:
            """Gaps and the target's tokenizer may take more than the scorer counted, so it may take a few tries."""
            budget = int(scoring.keep_ratio * chunks.sizes[chunks.cuttable].sum())
            order = ranked(chunks, scores, budget)
            spent = np.cumsum(chunks.sizes[order])
            while True:
                kept = least.copy()
                kept[order[spent <= budget]] = True
                if len((short := keeping(kept)).prompt) <= longest:
                    return short
                budget = budget * (longest - shortest) // (len(short.prompt) - shortest)

        return LongRequest(
            **vars(request), scorer_tokens=tuple(chunks.tokens.tolist()), longest=longest, shorten=shorten
        )
