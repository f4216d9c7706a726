"""Tokens on which no choice of the reference is a near tie.

Where a router's or an indexer's last pick barely beats the next, any rounding may swap them and move a row's logits
by as much as their own size. The largest error would then say only who had the worse luck.
"""

import random
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

from tests.support.models import VOCAB, random_tokens, reference_model

MARGIN = 2**-8  # of the last pick's score: half a step of bfloat16 at the most


class Ties(TorchFunctionMode):
    """Notes the rows of every top-k that is nearly tied."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: set[int] = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.__name__ == "topk" and (count := result[0].shape[-1]) < args[0].shape[-1]:
            last, following = args[0].flatten(0, -2).topk(count + 1).values[:, -2:].T
            near = (last > following) & (last - following < MARGIN * last.abs())
            self.rows.update(near.nonzero()[:, 0].tolist())
        return result


def decisive_tokens(folder: Path, count: int, device: str) -> list[int]:
    """Random, but the first token with a near tie is drawn again until there is none."""
    model, tokens, rng = reference_model(folder, torch.float32, device), random_tokens(count), random.Random(0)
    while True:
        with torch.no_grad(), Ties() as ties:
            model(torch.tensor([tokens], device=device), use_cache=False)
        if not ties.rows:
            return tokens
        tokens[min(ties.rows)] = rng.randrange(VOCAB)
