"""SmolVLM's tower: SigLIP over one tile, whose patches are joined in squares and projected."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lanewise.core.kernels.ops import Matrix
from lanewise.core.kernels.vision import vision_kernels
from lanewise.core.model import Model, vit
from lanewise.core.model.vit import PATCHES, POSITIONS, POST_NORM, Sizes, VisionTransformer
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import Weights
from lanewise.core.weights.safetensors_file import read_image_settings
from lanewise.core.weights.settings import Settings
from lanewise.families.idefics3.images import Processor

_QKV = ("attn_q", "attn_k", "attn_v")
_PROJECTION = "mm.model.fc.weight"
_MOST_TILES = 6  # on a side: the vocabulary names no more
_TILES = 4  # where the files do not say
_LANCZOS = 1
_HF_OUTER = {
    PATCHES: "model.vision_model.embeddings.patch_embedding",
    "v.position_embd": "model.vision_model.embeddings.position_embedding",
    POST_NORM: "model.vision_model.post_layernorm",
    "mm.model.fc": "model.connector.modality_projection.proj",
}
_HF_BLOCK = {
    "ln1": "layer_norm1",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.out_proj",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}


@dataclass(frozen=True, eq=False)
class Idefics3Tower(VisionTransformer):
    position_embd: Tensor  # [side, side, width]
    projection: Matrix

    def positions(self, rows: int, columns: int) -> Tensor:
        return self.position_embd

    def project(self, groups: Tensor) -> Tensor:
        return self.ops.matmul(self.ops.operand(groups), self.projection)

    def sample_sizes(self, tokens: Sequence[int]) -> list[tuple[int, int]]:
        tile = len(self.position_embd) * self.sizes.patch
        return [(tile, tile)]


def load_tower(checkpoint: Checkpoint, model: Model, max_tokens: int | None) -> Idefics3Tower | None:
    if checkpoint.dialect == "gguf":
        raise checkpoint.error("SmolVLM's tower is read from its safetensors, and not from an mmproj")
    if f"{_HF_OUTER[PATCHES]}.weight" not in checkpoint.tensors:
        return None
    config, keys = checkpoint.settings.section("vision_config"), read_image_settings(checkpoint)
    config.expect("hidden_act", "gelu_pytorch_tanh", feature="this activation in a tower")
    sizes = Sizes(  # the defaults are transformers'
        layers=config.integer("num_hidden_layers", 12),
        width=config.integer("hidden_size", 1152),
        heads=config.integer("num_attention_heads", 16),
        ffn_width=config.integer("intermediate_size", 3072),
        patch=config.integer("patch_size", 32),
        merge=checkpoint.settings.integer("scale_factor", 2),
        eps=config.number("layer_norm_eps", Sizes.eps),
    ).checked(checkpoint)
    if (tile := config.integer("image_size", 224)) % (sizes.patch * sizes.merge):
        raise checkpoint.error(f"a tile of {tile} pixels does not hold whole tokens of {sizes.patch * sizes.merge}")
    side, width = tile // sizes.patch, sizes.width
    shapes = sizes.shapes(_QKV) | vit.with_biases({PATCHES: (width, 3, sizes.patch, sizes.patch)})
    shapes |= {POSITIONS: (side * side, width), _PROJECTION: (model.embedding.columns, sizes.merge**2 * width)}
    dialect = vit.hf_dialect(_HF_OUTER, "model.vision_model.encoder.layers", _HF_BLOCK)
    weights = Weights.open(checkpoint, model.ops, shapes, dialect)
    return Idefics3Tower(
        ops=model.ops,
        processor=_processor(keys, tile, (side // sizes.merge) ** 2, max_tokens),
        kernels=vision_kernels(model.ops),
        **vit.load_transformer(weights, sizes, _QKV, weights.floats(f"{PATCHES}.weight"), keys),
        position_embd=weights.floats(POSITIONS).view(side, side, width),
        projection=weights.matrix(_PROJECTION),
    )


def _processor(keys: Settings, tile: int, tile_tokens: int, max_tokens: int | None) -> Processor:
    """With `max_tokens`, the grid is the largest whose tiles fit in them beside the single one."""
    keys.expect("resample", _LANCZOS, feature="this filter for resizing")
    keys.section("max_image_size").expect("longest_edge", tile, feature="a tile of another size than the tower's")
    longest = min(keys.section("size").integer("longest_edge", _TILES * tile), _MOST_TILES * tile)
    processor = Processor(tile, tile_tokens, longest, keys.flag("do_image_splitting", True))
    if max_tokens is None:
        return processor
    if max_tokens < tile_tokens:
        raise keys.error(f"an image takes at least {tile_tokens} tokens, which is more than --image-max-tokens")
    return replace(processor, longest=tile * min(max(math.isqrt(max_tokens // tile_tokens - 1), 1), _MOST_TILES))
