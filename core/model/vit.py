"""The vision transformer that towers share: pre-norm blocks over a frame's patches, with a bias in every layer.

A family says how patches learn their positions, and how a group of them becomes a token's row. Tensors have the names
that an mmproj file gives them.
"""

from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lanewise.core.images.processor import Pixels
from lanewise.core.kernels.ops import Matrix
from lanewise.core.kernels.vision import VisionKernels
from lanewise.core.model import matrices_of
from lanewise.core.model.tower import Tower
from lanewise.core.weights.biases import with_bias
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.formats import F32, Stored
from lanewise.core.weights.loading import Dialect, Weights
from lanewise.core.weights.settings import Settings

PATCHES, POSITIONS, POST_NORM = "v.patch_embd", "v.position_embd.weight", "v.post_ln"

_LARGEST_HEAD = 128
_LARGEST_GROUP = 128  # pixels on a side


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    heads: int
    ffn_width: int
    patch: int  # pixels on a side
    merge: int  # patches on a side of the group that makes a token
    eps: float = 1e-6

    def checked(self, checkpoint: Checkpoint) -> Self:
        if self.layers > len(checkpoint.tensors):  # before anything is sized by it
            raise checkpoint.error(f"its tower claims {self.layers:,} layers, in {len(checkpoint.tensors)} tensors")
        if self.width % (4 * self.heads) or self.width > _LARGEST_HEAD * self.heads:
            rule = f"only heads of a multiple of 4 values, up to {_LARGEST_HEAD}"
            raise checkpoint.error(f"a tower of {self.heads} heads in a width of {self.width} is not supported, {rule}")
        if (side := self.patch * self.merge) > _LARGEST_GROUP:
            raise checkpoint.error(f"a token of {side:,} by {side:,} pixels is not supported")
        return self

    def shapes(self, qkv: Sequence[str]) -> dict[str, Shape]:
        """The blocks and the norm after them. `qkv` names one projection, or three."""
        width, ffn_width = self.width, self.ffn_width
        block: dict[str, Shape] = dict.fromkeys(qkv, (3 * width // len(qkv), width))
        block |= {"ln1": (width,), "ln2": (width,), "attn_out": (width, width)}
        block |= {"ffn_up": (ffn_width, width), "ffn_down": (width, ffn_width)}
        layers = {f"v.blk.{index}.{name}": shape for index in range(self.layers) for name, shape in block.items()}
        return with_biases(layers | {POST_NORM: (width,)})


@dataclass(frozen=True, eq=False)
class LayerNorm:
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True, eq=False)
class Block:
    ln1: LayerNorm
    attn_qkv: Matrix
    attn_out: Matrix
    ln2: LayerNorm
    ffn_up: Matrix
    ffn_down: Matrix


@dataclass(frozen=True, eq=False)
class VisionTransformer(Tower):
    """Patches are listed group by group, so that a token's lie side by side.

    What torch does here is to copy, and to add or multiply single values, whose bits no library can change.
    """

    kernels: VisionKernels
    sizes: Sizes
    mean: Tensor  # [3], of the levels from 0 to 255
    gain: Tensor  # [3]: one over their deviation
    patch_embd: Matrix
    blocks: Sequence[Block]
    post_ln: LayerNorm

    @property
    def settings(self) -> str:
        return f"{self.sizes} {self.mean.tolist()} {self.gain.tolist()}"

    def encode(self, pixels: Pixels) -> Generator[None, None, Tensor]:
        grid = pixels.shape[0] // self.sizes.patch, pixels.shape[1] // self.sizes.patch
        x, turns = self._embed(pixels, grid), self.turns(*grid)
        turns = None if turns is None else self._grouped(turns)
        for block in self.blocks:
            yield
            x = self._attend(block, x, turns)
            x = self._feed_forward(block, x)
        return self.project(self._norm(x, self.post_ln).view(len(x) // self.sizes.merge**2, -1))

    @abstractmethod
    def positions(self, rows: int, columns: int) -> Tensor:
        """What the patches of such a grid gain: [rows, columns, width]."""

    def turns(self, rows: int, columns: int) -> Tensor | None:
        """The cosines and sines by which their queries and keys turn, if they do: [rows, columns, 2, head size / 2]."""
        return None

    @abstractmethod
    def project(self, groups: Tensor) -> Tensor:
        """The tokens' rows, from their normed patches side by side."""

    def sample_sizes(self, tokens: Sequence[int]) -> list[tuple[int, int]]:
        """The height and width of frames to warm up on: one for each of these counts that a frame can have."""
        side = self.sizes.patch * self.sizes.merge
        return [(side, count * side) for count in tokens if count <= self.processor.most_tokens]

    def warm_up(self) -> None:
        shallow, sizes = replace(self, blocks=self.blocks[:1]), self.sample_sizes(self.ops.warm_rows)
        with self.ops.compiling():
            for size in sizes:
                list(shallow.encode(np.zeros((*size, 3), np.uint8)))
        if self.ops.has_card:  # a kernel's first launch is slow too
            for size in sizes:
                list(shallow.encode(np.zeros((*size, 3), np.uint8)))

    def workspace_bytes(self, tokens: int) -> tuple[int, int]:
        sizes, patches = self.sizes, tokens * self.sizes.merge**2
        values = max(4 * sizes.width + 2 * sizes.ffn_width, 10 * sizes.width, 12 * sizes.patch**2 + 3 * sizes.width)
        matrices = matrices_of(replace(self, blocks=self.blocks[:1]))
        scratch = max(self.ops.scratch_bytes(matrix, patches) for matrix in matrices)
        return 4 * patches * (sizes.width + sizes.width // sizes.heads), 4 * patches * values + scratch

    def _embed(self, pixels: Pixels, grid: tuple[int, int]) -> Tensor:
        ops, patch = self.ops, self.sizes.patch
        levels = (torch.tensor(pixels).to(ops.device) - self.mean) * self.gain
        patches = self._grouped(levels.view(grid[0], patch, grid[1], patch, 3).permute(0, 2, 4, 1, 3)).flatten(1)
        return ops.matmul(ops.operand(patches), self.patch_embd, self._grouped(self.positions(*grid)))

    def _attend(self, block: Block, x: Tensor, turns: Tensor | None) -> Tensor:
        ops = self.ops
        qkv = ops.matmul(ops.operand(self._norm(x, block.ln1)), block.attn_qkv)
        return ops.matmul(ops.operand(self.kernels.attend_all(qkv, self.sizes.heads, turns)), block.attn_out, x)

    def _feed_forward(self, block: Block, x: Tensor) -> Tensor:
        ops = self.ops
        hidden = self.kernels.gelu(ops.matmul(ops.operand(self._norm(x, block.ln2)), block.ffn_up))
        return ops.matmul(hidden, block.ffn_down, x)

    def _norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return self.kernels.layer_norm(x, norm.weight, norm.bias, self.sizes.eps)

    def _grouped(self, grid: Tensor) -> Tensor:
        """From [rows, columns, ...] to [patches, ...]: groups row by row, and likewise the patches of each."""
        (rows, columns, *rest), merge = grid.shape, self.sizes.merge
        groups = grid.reshape(rows // merge, merge, columns // merge, merge, *rest).transpose(1, 2)
        return groups.reshape(rows * columns, *rest).contiguous()


def with_biases(layers: Mapping[str, Shape]) -> dict[str, Shape]:
    """The weight and the bias of each layer, from the shape of its weight."""
    return {f"{name}.weight": shape for name, shape in layers.items()} | {
        f"{name}.bias": shape[:1] for name, shape in layers.items()
    }


def hf_dialect(outer: Mapping[str, str], blocks: str, names: Mapping[str, str]) -> Dialect:
    """Of a tower inside its model's safetensors. `blocks` is their prefix, and `names` are a block's layers."""

    def rename(name: str) -> str:
        layer, _, last = name.rpartition(".")
        if layer in outer:
            return f"{outer[layer]}.{last}"
        _, _, index, role = layer.split(".")
        return f"{blocks}.{index}.{names[role]}.{last}"

    return Dialect(rename, ignored=("*",), own_settings=False)


def linear(weights: Weights, *names: str) -> Matrix:
    """Projections of one input, stacked, with their biases."""
    matrix = weights.matrix(*(f"{name}.weight" for name in names))
    return with_bias(matrix, torch.cat([weights.floats(f"{name}.bias") for name in names]))


def load_transformer(
    weights: Weights, sizes: Sizes, qkv: Sequence[str], kernel: Tensor, keys: Settings
) -> dict[str, Any]:
    """The fields that hold a `VisionTransformer`'s weights.

    `kernel` is the patches', as [width, 3, patch, patch], and `keys` hold the mean and deviation of the pixels.
    """
    mean, std = keys.numbers("image_mean", [0.5] * 3, above=-1), keys.numbers("image_std", [0.5] * 3, above=0)

    def norm(weights: Weights, name: str) -> LayerNorm:
        return LayerNorm(weights.floats(f"{name}.weight"), weights.floats(f"{name}.bias"))

    def block(own: Weights) -> Block:
        projections = {name: linear(own, name) for name in ("attn_out", "ffn_up", "ffn_down")}
        return Block(ln1=norm(own, "ln1"), attn_qkv=linear(own, *qkv), ln2=norm(own, "ln2"), **projections)

    patches = weights.ops.pack(Stored(F32, kernel.flatten(1).contiguous().view(torch.uint8)))
    return {
        "sizes": sizes,
        "mean": torch.tensor([255.0 * value for value in mean], device=weights.ops.device),
        "gain": torch.tensor([1 / (255 * value) for value in std], device=weights.ops.device),
        "patch_embd": with_bias(patches, weights.floats(f"{PATCHES}.bias")),
        "blocks": tuple(block(replace(weights, prefix=f"v.blk.{index}.")) for index in range(sizes.layers)),
        "post_ln": norm(weights, POST_NORM),
    }
