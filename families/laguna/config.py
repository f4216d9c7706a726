"""A Laguna's settings, and the tensors that they call for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.loading import Dialect, in_blocks
from lanewise.core.weights.routed import Routed
from lanewise.core.weights.settings import Settings
from lanewise.families.laguna.dialects import BIAS, GATE
from lanewise.families.laguna.rope import Rope

_SIGMOID = 2  # as a GGUF's expert_gating_func
_PERIOD = 4  # one full layer, then the sliding ones
_HEAD_STEP = 16  # attention kernels read heads in pieces of this size


@dataclass(frozen=True)
class Layer:
    heads: int
    slides: bool
    sparse: bool


@dataclass(frozen=True)
class Config:
    decoder: Decoder  # with the first layer's heads, and the shared expert's width
    layers: tuple[Layer, ...]
    ropes: Mapping[bool, Rope]  # by whether a layer slides
    window: int
    gates_elements: bool  # rather than heads
    dense_width: int
    routed: Routed
    routed_scale: float

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint, dialect: Dialect) -> "Config":
        keys = checkpoint.settings
        keys.expect("expert_gating_func", _SIGMOID, feature="a router without a sigmoid")
        keys.expect("expert_weights_norm", True, feature="a router whose weights are not normalised")
        keys.expect("expert_group_count", 0, 1, feature="routing by groups of experts")
        keys.expect("attention.key_length_swa", keys.get("attention.key_length"), feature="a second head size")
        keys.expect("attention.sink_enabled", False, feature="an attention sink")
        stated = _head_counts(keys, "attention.head_count")
        decoder = Decoder.from_gguf(checkpoint, mixture=True, heads=stated[0])
        heads = stated if isinstance(keys.get("attention.head_count"), list) else stated * decoder.layers
        window = keys.integer("attention.sliding_window", 0, least=0)
        dense = keys.integer("leading_dense_block_count", 0, least=0)
        sliding = _pattern(keys, decoder.layers) if window else [False] * decoder.layers
        return cls(
            decoder,
            _layers(keys, heads, sliding, [index >= dense for index in range(decoder.layers)]),
            ropes={slides: Rope.from_gguf(keys, decoder.head_size, slides) for slides in set(sliding)},
            window=window,
            gates_elements=_gates_elements(checkpoint, dialect, heads[0] * decoder.head_size),
            dense_width=keys.integer("feed_forward_length"),
            routed=Routed.from_gguf(keys),
            routed_scale=keys.number("expert_weights_scale", 1.0),
        )._checked(keys)

    @classmethod
    def from_hf(cls, checkpoint: Checkpoint, dialect: Dialect) -> "Config":
        config = checkpoint.settings
        config.expect("gating", True, "per-head", "per-element", feature="attention without its gate")
        config.expect("moe_apply_router_weight_on_input", False, feature="weighting an expert's input")
        config.expect("moe_router_logit_softcapping", 0, feature="capping the router's logits")
        config.expect("norm_topk_prob", True, feature="a router whose weights are not normalised")
        config.expect("scoring_func", "sigmoid", feature="a router without a sigmoid")
        config.expect("swa_attention_sink_enabled", False, feature="an attention sink")
        decoder = Decoder.from_hf(checkpoint, config, mixture=True)
        heads, sliding = [decoder.heads] * decoder.layers, [False] * decoder.layers
        sparse = [index > 0 for index in range(decoder.layers)]
        if config.get("num_attention_heads_per_layer") is not None:
            heads = _head_counts(config, "num_attention_heads_per_layer")
        if config.get("layer_types") is not None:
            kinds = config.choices("layer_types", decoder.layers, "full_attention", "sliding_attention")
            sliding = [kind == "sliding_attention" for kind in kinds]
        if config.get("mlp_layer_types") is not None:
            sparse = [kind == "sparse" for kind in config.choices("mlp_layer_types", decoder.layers, "dense", "sparse")]
        return cls(
            decoder,
            _layers(config, heads, sliding, sparse),
            ropes={slides: Rope.from_hf(config, decoder.head_size, slides) for slides in set(sliding)},
            window=config.integer("sliding_window") if any(sliding) else 0,
            gates_elements=_gates_elements(checkpoint, dialect, heads[0] * decoder.head_size),
            dense_width=config.integer("intermediate_size"),
            routed=Routed.from_hf(config),
            routed_scale=config.number("moe_routed_scaling_factor", 1.0),
        )._checked(config)

    def shapes(self) -> dict[str, Shape]:
        return self.decoder.outer_shapes() | in_blocks(map(self._block_shapes, self.layers))

    def _block_shapes(self, layer: Layer) -> dict[str, Shape]:
        decoder = replace(self.decoder, heads=layer.heads)
        width, size = decoder.width, decoder.head_size
        shapes = decoder.attention_shapes() | {
            "attn_norm.weight": (width,),
            "attn_q_norm.weight": (size,),
            "attn_k_norm.weight": (size,),
            GATE: (layer.heads * size if self.gates_elements else layer.heads, width),
            "ffn_norm.weight": (width,),
        }
        if layer.sparse:
            return shapes | self.routed.shapes(width) | {BIAS: (self.routed.count,)} | decoder.ffn_shapes("_shexp")
        return shapes | replace(decoder, ffn_width=self.dense_width).ffn_shapes()

    def _checked(self, settings: Settings) -> "Config":
        kv_heads, size = self.decoder.kv_heads, self.decoder.head_size
        if uneven := [layer.heads for layer in self.layers if layer.heads % kv_heads]:
            raise settings.error(f"{uneven[0]} query heads cannot share {kv_heads} key heads evenly")
        if size % _HEAD_STEP:
            raise settings.error(f"heads of {size} are not supported, only multiples of {_HEAD_STEP}")
        return self


def _head_counts(settings: Settings, key: str) -> list[int]:
    counts = settings.integers(key) if isinstance(settings.get(key), list) else [settings.integer(key)]
    if min(counts, default=0) < 1:
        raise settings.error(f"the setting {settings.prefix}{key} must give every layer a head")
    return counts


def _pattern(keys: Settings, layers: int) -> list[bool]:
    """Which layers slide. Published files do not say."""
    key = "attention.sliding_window_pattern"
    if isinstance(keys.get(key), list):
        return list(map(bool, keys.choices(key, layers, True, False)))
    period = keys.integer(key, _PERIOD)
    return [index % period > 0 for index in range(layers)]


def _layers(settings: Settings, heads: Sequence[int], sliding: list[bool], sparse: list[bool]) -> tuple[Layer, ...]:
    if len(heads) != len(sliding):
        raise settings.error(f"it has {len(heads):,} head counts for {len(sliding)} layers")
    return tuple(map(Layer, heads, sliding, sparse))


def _gates_elements(checkpoint: Checkpoint, dialect: Dialect, queries: int) -> bool:
    """A GGUF has no key for it."""
    return checkpoint.info(dialect.rename(f"blk.0.{GATE}")).rows == queries
