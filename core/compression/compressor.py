"""The host's share of compression: what the scorer is to read, and what the target reads afterwards."""

from dataclasses import replace

import numpy as np
import tokenizers
from numpy.typing import NDArray

from lanewise.core.compression.chunks import chunked
from lanewise.core.compression.passages import passages_of
from lanewise.core.compression.selection import essential, ranked
from lanewise.core.errors import too_long
from lanewise.core.lanes.request import Cut, Request
from lanewise.core.lanes.summary import Scoring
from lanewise.core.text.chat import Chat
from lanewise.core.text.prompt import encode_chat, encode_prompt
from lanewise.core.text.tokenizer import Tokenizer


class Compressor:
    """Safe to share between threads."""

    def __init__(self, scoring: Scoring) -> None:
        self._scoring = scoring
        self._reader = tokenizers.Tokenizer.from_str(scoring.tokenizer)
        self._reader.encode_special_tokens = True  # as the text that they are

    def plan(self, tokenizer: Tokenizer, prompt: str | Chat, request: Request) -> Cut | None:
        """None if the request is to stay whole. The length of what is left is bounded before anything is scored."""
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
            return replace(request, prompt=encoded.tokens, marks=encoded.marks)

        least = essential(chunks)
        frame, shortest = (len(keeping(kept).prompt) for kept in (~chunks.cuttable, least))
        longest = max(shortest, frame + int(scoring.keep_ratio * (whole - frame)))
        if longest >= whole or least.all():
            return None
        if len(chunks.tokens) > scoring.limit:
            raise too_long("prompt", len(chunks.tokens), scoring.limit)

        def apply(scores: NDArray[np.float32]) -> Request:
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

        return Cut(tuple(chunks.tokens.tolist()), longest, apply)
