"""Passages as the scorer reads them, in chunks that are kept or dropped whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import tokenizers
from numpy.typing import NDArray

from lanewise.core.compression.passages import Passage
from lanewise.core.text.segments import refusing

CHUNK = 32  # of the scorer's tokens
GAP = "\n...\n"  # stands for what was dropped, so that the two sides cannot join into a word or a tag

_SHORTEST = {"old": 2 * CHUNK, "recent": 1000, "fixed": np.inf}  # tokens, below which a passage stays whole
_SLICE = 1 << 14  # characters
_BATCH = 8  # slices; all callers' batches share one pool of threads
_BETWEEN = "\n\n"  # passages, for the scorer alone


@dataclass(frozen=True)
class Chunks:
    tokens: NDArray[np.int64]  # of all chunks in turn
    texts: list[list[str]]  # for each passage, the chunks that spell it
    sizes: NDArray[np.int64]  # the tokens of each chunk
    cuttable: NDArray[np.bool_]
    depths: NDArray[np.float64]  # in a recent passage, the lesser of the chunks after it and thrice those before

    def spelt(self, kept: NDArray[np.bool_]) -> list[str]:
        """Each passage, with only these chunks."""
        flags = iter(kept.tolist())
        runs = (groupby(chunks, lambda _: next(flags)) for chunks in self.texts)
        return ["".join("".join(run) if keep else GAP for keep, run in passage) for passage in runs]


def chunked(tokenizer: tokenizers.Tokenizer, passages: Sequence[Passage]) -> Chunks:
    """Chunks part at offsets in characters, so the target's tokenizer does not matter, and no character is split."""
    tokens: list[int] = []
    texts, sizes, cuttable, depths = [], [], [], []
    for passage in passages:
        first, starts = len(tokens), []
        for offset, encoding in _encoded(tokenizer, passage.text + _BETWEEN * (passage is not passages[-1])):
            spans = encoding.offsets
            for token in range(0, len(encoding), CHUNK):
                starts.append(offset + spans[token][0])
                sizes.append(min(CHUNK, len(encoding) - token))
            tokens += encoding.ids
        count = len(starts)
        bounds = [0, *starts[1:], len(passage.text)]
        texts.append([passage.text[bounds[index] : bounds[index + 1]] for index in range(count)])
        cuttable += [len(tokens) - first >= _SHORTEST[passage.kind]] * count
        depths += [min(3 * index, count - 1 - index) if passage.kind == "recent" else np.inf for index in range(count)]
    return Chunks(np.array(tokens, int), texts, np.array(sizes, int), np.array(cuttable, bool), np.array(depths, float))


def _encoded(tokenizer: tokenizers.Tokenizer, text: str) -> Iterator[tuple[int, tokenizers.Encoding]]:
    offsets = range(0, len(text), _SLICE)
    for first in range(0, len(offsets), _BATCH):
        batch = offsets[first : first + _BATCH]
        slices = [text[offset : offset + _SLICE] for offset in batch]
        with refusing("the scorer's"):
            encodings = tokenizer.encode_batch(slices, add_special_tokens=False)
        yield from zip(batch, encodings, strict=True)
