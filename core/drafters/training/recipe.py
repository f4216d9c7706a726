"""Chooses a drafter's sizes and a training step's, from the target and the memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import torch

from lanewise.core.drafters.dflash.config import Config
from lanewise.core.drafters.dflash.sizes import Sizes
from lanewise.core.errors import SetupError
from lanewise.core.kernels.ops import Ops
from lanewise.core.memory.plan import gib
from lanewise.core.model import Model

SLICE_LOGITS = 1 << 27  # that the loss holds at a time

_BLOCK_SIZE = 8
_TAPS = 5
_ROPE_BASE = 1e4
_EPS = 1e-6
_WIDE = 2048  # a target of this width or more gets larger heads and smaller steps
_LONGEST_REACH = 2048
_STEP_SHARE = 0.6  # of the free memory; the engine's streams and the kept taps get the rest


@dataclass(frozen=True)
class Recipe:
    """A drafter, and the batches that it is trained on."""

    sizes: Sizes
    config: Config
    sequences: int  # in a step
    anchors: int  # in each sequence
    reply_tokens: int  # the longest reply that is trained on

    @property
    def parameters(self) -> int:
        return sum(map(prod, self.sizes.shapes().values()))

    @property
    def reach(self) -> int:
        """The tokens at a prompt's end that are kept with its reply."""
        windowed = all(map(self.config.slides, range(self.sizes.layers)))
        return min(self.config.window, _LONGEST_REACH) if windowed else _LONGEST_REACH

    @property
    def longest(self) -> int:
        """The most tokens in a sequence."""
        return self.reach + self.reply_tokens

    @property
    def feature_width(self) -> int:
        return self.sizes.taps * self.sizes.width

    def step_bytes(self, vocab: int, dtype: torch.dtype) -> int:
        """An upper bound on what training takes, but for the kept taps.

        A parameter has its value, its gradient and two moments in float32, and a copy in `dtype`.
        """
        sizes, size = self.sizes, dtype.itemsize
        rows, queries = self.anchors * self.config.block_size, sizes.heads * sizes.head_size
        keys = self.longest + rows
        of_row = 4 * size * sizes.ffn_width + 24 * sizes.width + 16 * queries
        of_key = 2 * size * queries + 8 * sizes.cache_width + size * rows
        layer = rows * of_row + keys * of_key + self.longest * size * sizes.width
        context = self.longest * ((2 + size) * self.feature_width + 16 * sizes.width)
        activations = self.sequences * ((sizes.layers + 1) * layer + context)  # one more for the backward pass
        logits = 3 * size * min(SLICE_LOGITS, self.sequences * rows * vocab)
        return (16 + size) * self.parameters + size * vocab * sizes.width + activations + logits


def compute_type(ops: Ops) -> torch.dtype:
    """bfloat16 where the device multiplies it natively."""
    if ops.has_card:
        return torch.bfloat16
    from lanewise.core.kernels.cpu.host import has_feature  # imports Numba

    return torch.bfloat16 if has_feature("avx512bf16") else torch.float32


def designs(target: Model, mask_token: int, on_gpu: bool) -> Iterator[tuple[Sizes, Config]]:
    """New drafters for a target: the best first, then ever smaller ones.

    Every layer has a window no longer than the replies that it learns from, so it is at home in any context.
    """
    width, depth = target.embedding.columns, len(target.blocks)
    head_size = 128 if width >= _WIDE else 64
    heads = min(max(width // head_size, 1), 32)
    kv_heads = max(count for count in range(1, 9) if heads % count == 0 and count <= max(heads // 3, 1))
    first, last = (1, depth - 3) if depth >= _TAPS + 3 else (0, depth - 1)
    taps = tuple(sorted({round(first + index * (last - first) / (_TAPS - 1)) for index in range(_TAPS)}))
    deepest = min(max(depth // 7, 2), 5) if on_gpu else 2
    shrinking = [(layers, 8 / 3) for layers in range(deepest, 1, -1)] + [(2, 1), (1, 1)]
    for layers, growth in shrinking:
        ffn_width = 256 * max(round(width * growth / 256), 1)
        config = Config(
            layers=layers,
            taps=taps,
            block_size=_BLOCK_SIZE,
            mask_token=mask_token,
            eps=_EPS,
            rope_base=_ROPE_BASE,
            yarn=None,
            window=_reply_tokens(on_gpu),
            pattern=(True,) * layers,
            causal=False,
            target_layers=depth,
            vocab=target.vocab,
        )
        yield Sizes(width, layers, ffn_width, heads, kv_heads, head_size, len(taps)), config


def choose_recipe(
    drafters: list[tuple[Sizes, Config]], vocab: int, dtype: torch.dtype, on_gpu: bool, free_bytes: int
) -> Recipe:
    """The first of these drafters that fits with a quarter of a full step, or else the last with any step."""
    for index, (sizes, config) in enumerate(drafters, 1):
        sequences, rows = (16 if sizes.width >= _WIDE else 32, 512) if on_gpu else (8, 64)
        recipe = Recipe(sizes, config, sequences, max(rows // config.block_size, 1), _reply_tokens(on_gpu))
        for count in range(sequences, 0 if index == len(drafters) else sequences // 4 - 1, -1):
            recipe = replace(recipe, sequences=count)
            if recipe.step_bytes(vocab, dtype) <= _STEP_SHARE * free_bytes:
                return recipe
    needed = gib(int(recipe.step_bytes(vocab, dtype) / _STEP_SHARE))
    raise SetupError(
        f"training a drafter of {recipe.parameters:,} parameters needs {needed} beside the "
        f"target, but {gib(free_bytes)} is free; train on a smaller file of the model, or on a larger device"
    )


def _reply_tokens(on_gpu: bool) -> int:
    return 512 if on_gpu else 192
