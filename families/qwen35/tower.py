"""Qwen3.5's vision tower, from its model's safetensors or from an mmproj file."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lanewise.core.kernels.ops import Matrix
from lanewise.core.kernels.vision import vision_kernels
from lanewise.core.model import Model, vit
from lanewise.core.model.vit import PATCHES, POSITIONS, POST_NORM, Sizes, VisionTransformer
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.loading import Dialect, Weights
from lanewise.core.weights.safetensors_file import read_image_settings
from lanewise.core.weights.settings import Settings
from lanewise.families.qwen35.images import Processor

PROJECTOR = "qwen3vl_merger"

_QKV = ("attn_qkv",)
_SECOND_FRAME = f"{PATCHES}.weight.1"
_MARK = "patch_embed.proj.weight"  # of a tower among safetensors, under any prefix
_LEAST_PIXELS, _MOST_PIXELS = 1 << 16, 1 << 24  # where the files do not say
_DEFAULT_TOKENS = 4096  # attention is quadratic, and a 1440p screenshot still keeps every pixel
_ROPE_BASE = 10_000.0
_HF_OUTER = {
    PATCHES: "patch_embed.proj",
    "v.position_embd": "pos_embed",
    POST_NORM: "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
}
_HF_BLOCK = {
    "ln1": "norm1",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ln2": "norm2",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}


@dataclass(frozen=True, eq=False)
class Qwen35Tower(VisionTransformer):
    position_embd: Tensor  # [side, side, width]
    merger_up: Matrix
    merger_down: Matrix

    def positions(self, rows: int, columns: int) -> Tensor:
        return _stretched(_stretched(self.position_embd, rows).transpose(0, 1), columns).transpose(0, 1)

    def turns(self, rows: int, columns: int) -> Tensor:
        """Half of a head's pairs turn by the patch's row, and half by its column."""
        pairs = self.sizes.width // self.sizes.heads // 4
        angles = np.outer(np.arange(max(rows, columns)), _ROPE_BASE ** (-np.arange(pairs) / pairs))
        table = torch.from_numpy(np.stack([np.cos(angles), np.sin(angles)], 1)).float().to(self.ops.device)
        return torch.cat(torch.broadcast_tensors(table[:rows, None], table[None, :columns]), 3)

    def project(self, groups: Tensor) -> Tensor:
        hidden = self.kernels.gelu(self.ops.matmul(self.ops.operand(groups), self.merger_up), exact=True)
        return self.ops.matmul(hidden, self.merger_down)


def _stretched(table: Tensor, count: int) -> Tensor:
    """So many samples along the first axis, from its first entry to its last, each between its two neighbours."""
    places = np.linspace(0, len(table) - 1, count)
    below, above = (torch.from_numpy(ends(places)).long().to(table.device) for ends in (np.floor, np.ceil))
    shares = torch.from_numpy(places % 1).float().to(table.device)[:, None, None]
    return table[below] * (1 - shares) + table[above] * shares


def shapes(sizes: Sizes, side: int, out_width: int) -> dict[str, Shape]:
    """Of an mmproj file, whose table of positions has so many on a side."""
    joined, kernel = sizes.merge**2 * sizes.width, (sizes.width, 3, sizes.patch, sizes.patch)
    outer = vit.with_biases({PATCHES: kernel, "mm.0": (joined, joined), "mm.2": (out_width, joined)})
    return sizes.shapes(_QKV) | outer | {_SECOND_FRAME: kernel, POSITIONS: (side * side, sizes.width)}


def load_tower(checkpoint: Checkpoint, model: Model, max_tokens: int | None) -> Qwen35Tower | None:
    """A still image is a video's frame twice, so the kernels of the two frames are added."""
    if checkpoint.dialect == "gguf":
        weights, sizes, keys, (least, most) = _open_mmproj(checkpoint, model)
        kernel = weights.floats(f"{PATCHES}.weight") + weights.floats(_SECOND_FRAME)
    elif prefix := next((name.removesuffix(_MARK) for name in checkpoint.tensors if name.endswith(_MARK)), None):
        weights, sizes, keys, (least, most) = _open_safetensors(checkpoint, model, prefix)
        kernel = weights.floats(f"{PATCHES}.weight").sum(2)
    else:
        return None
    side, table = sizes.patch * sizes.merge, weights.floats(POSITIONS)
    most = max_tokens * side**2 if max_tokens else min(most, _DEFAULT_TOKENS * side**2)
    return Qwen35Tower(
        ops=model.ops,
        processor=Processor(side, min(least, most), most),
        kernels=vision_kernels(model.ops),
        **vit.load_transformer(weights, sizes, _QKV, kernel, keys),
        position_embd=table.view(round(len(table) ** 0.5), -1, sizes.width),
        merger_up=vit.linear(weights, "mm.0"),
        merger_down=vit.linear(weights, "mm.2"),
    )


_Opened = tuple[Weights, Sizes, Settings, tuple[int, int]]  # with the settings of pixels, and their least and most


def _open_mmproj(checkpoint: Checkpoint, model: Model) -> _Opened:
    kind = checkpoint.settings.text("projector_type", checkpoint.settings.text("vision.projector_type", "none"))
    if kind != PROJECTOR:
        raise checkpoint.error(f"its projector is {kind}, but this model's tower has {PROJECTOR}")
    keys = Settings(checkpoint.name, checkpoint.metadata, "clip.vision.")
    sizes = Sizes(
        layers=keys.integer("block_count"),
        width=keys.integer("embedding_length"),
        heads=keys.integer("attention.head_count"),
        ffn_width=keys.integer("feed_forward_length"),
        patch=keys.integer("patch_size"),
        merge=keys.integer("spatial_merge_size", 2),
        eps=keys.number("attention.layer_norm_epsilon", Sizes.eps),
    ).checked(checkpoint)
    keys.expect("is_deepstack_layers", [], [False] * sizes.layers, feature="a tower with deepstack layers")
    _check_width(keys, "projection_dim", model)
    wanted = shapes(sizes, max(keys.integer("image_size") // sizes.patch, 1), model.embedding.columns)
    pixels = keys.integer("image_min_pixels", _LEAST_PIXELS), keys.integer("image_max_pixels", _MOST_PIXELS)
    return Weights.open(checkpoint, model.ops, wanted, Dialect(own_settings=False)), sizes, keys, pixels


def _open_safetensors(checkpoint: Checkpoint, model: Model, prefix: str) -> _Opened:
    config, keys = checkpoint.settings.section("vision_config"), read_image_settings(checkpoint)
    sizes = Sizes(
        layers=config.integer("depth"),
        width=config.integer("hidden_size"),
        heads=config.integer("num_heads"),
        ffn_width=config.integer("intermediate_size"),
        patch=config.integer("patch_size"),
        merge=config.integer("spatial_merge_size", 2),
    ).checked(checkpoint)
    config.expect("deepstack_visual_indexes", [], feature="a tower with deepstack layers")
    config.expect("hidden_act", "gelu_pytorch_tanh", feature="this activation in a tower")
    _check_width(config, "out_hidden_size", model)
    wanted = shapes(sizes, round(config.integer("num_position_embeddings") ** 0.5), model.embedding.columns)
    del wanted[_SECOND_FRAME]
    wanted[f"{PATCHES}.weight"] = (sizes.width, 3, 2, sizes.patch, sizes.patch)
    dialect = vit.hf_dialect({own: prefix + name for own, name in _HF_OUTER.items()}, f"{prefix}blocks", _HF_BLOCK)
    areas = keys.section("size")  # despite their names
    least = keys.integer("min_pixels", areas.integer("shortest_edge", _LEAST_PIXELS))
    most = keys.integer("max_pixels", areas.integer("longest_edge", _MOST_PIXELS))
    return Weights.open(checkpoint, model.ops, wanted, dialect), sizes, keys, (least, most)


def _check_width(keys: Settings, key: str, model: Model) -> None:
    if (width := keys.integer(key)) != model.embedding.columns:
        raise keys.error(f"this tower is for a model of width {width}, not {model.embedding.columns}")
