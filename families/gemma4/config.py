"""Gemma 4's settings, from either container, and the tensors that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lanewise.core.model.plain import ROPE_DIVISORS
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.loading import in_blocks
from lanewise.core.weights.rotary import Rotary, checked_width, rope_section, scaling_of
from lanewise.core.weights.routed import Routed
from lanewise.core.weights.settings import Settings
from lanewise.core.weights.text_part import text_settings
from lanewise.core.weights.windows import FULL, SLIDING, for_kind, sliding_layers

TABLE, PROJECTION, PROJECTION_NORM = (f"per_layer_{name}.weight" for name in ("token_embd", "model_proj", "proj_norm"))
ROUTER_NORM, GAINS, SCALE = "ffn_gate_inp.scale", "ffn_down_exps.scale", "layer_output_scale.weight"
EXPERT_NORMS = "post_ffw_norm_1.weight", "pre_ffw_norm_2.weight", "post_ffw_norm_2.weight"

_NORMS = "attn_norm.weight", "post_attention_norm.weight", "ffn_norm.weight", "post_ffw_norm.weight"
_PERIOD = 6
_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_DEFAULTS = {"head_dim": 256, "tie_word_embeddings": True, "rope_parameters": _ROPES}


@dataclass(frozen=True)
class Layer:
    sizes: Decoder
    slides: bool
    values: bool  # it has a projection for them; otherwise they are its keys before their norm


@dataclass(frozen=True)
class Config:
    layers: Sequence[Layer]
    window: int
    ropes: dict[bool, Rotary]  # by whether a layer slides
    turning: int | None  # the pairs of a full layer's head that turn; None if the file holds ROPE_DIVISORS
    shared_layers: int  # at the end, which attend over the keys and values of the last earlier layer of their kind
    input_width: int  # of each layer's own embedding; 0 for none
    routed: Routed | None
    gains: bool  # for each expert. The converter folds them into experts of NVFP4
    logit_cap: float

    @property
    def decoder(self) -> Decoder:
        return self.layers[-1].sizes

    def source(self, index: int) -> int | None:
        """The layer whose cache this one attends over."""
        own = range(len(self.layers) - self.shared_layers)
        alike = (other for other in reversed(own) if self.layers[other].slides == self.layers[index].slides)
        return index if index in own else next(alike, None)

    def shapes(self) -> dict[str, Shape]:
        decoder, inputs = self.decoder, len(self.layers) * self.input_width
        shapes = decoder.outer_shapes() | in_blocks(map(self._block_shapes, range(len(self.layers))))
        if self.turning is None:
            shapes[ROPE_DIVISORS] = (self.ropes[False].width // 2,)
        if inputs:
            shapes |= {TABLE: (decoder.vocab, inputs), PROJECTION: (inputs, decoder.width)}
            shapes[PROJECTION_NORM] = (self.input_width,)
        return shapes

    def _block_shapes(self, index: int) -> dict[str, Shape]:
        layer, sizes, width = self.layers[index], self.layers[index].sizes, self.decoder.width
        shapes = sizes.attention_shapes() | sizes.ffn_shapes() | {SCALE: (1,)} | dict.fromkeys(_NORMS, (width,))
        shapes |= {f"attn_{part}_norm.weight": (sizes.head_size,) for part in "qk"}
        if self.routed:
            shapes |= self.routed.shapes(width) | dict.fromkeys((ROUTER_NORM, *EXPERT_NORMS), (width,))
            shapes |= {GAINS: (self.routed.count,)} if self.gains else {}
        if self.input_width:
            shapes |= {"inp_gate.weight": (self.input_width, width), "proj.weight": (width, self.input_width)}
            shapes["post_norm.weight"] = (width,)
        absent = ("attn_k", "attn_v") if self.source(index) != index else () if layer.values else ("attn_v",)
        return {name: shape for name, shape in shapes.items() if not name.startswith(absent)}


def read_config(checkpoint: Checkpoint) -> Config:
    config = _from_gguf(checkpoint) if checkpoint.dialect == "gguf" else _from_hf(checkpoint)
    for index, layer in enumerate(config.layers):
        if (source := config.source(index)) is None:
            raise checkpoint.error(f"layer {index} shares keys, but no earlier layer of its kind has any")
        theirs = config.layers[source].sizes
        if (layer.sizes.kv_heads, layer.sizes.head_size) != (theirs.kv_heads, theirs.head_size):
            raise checkpoint.error(f"layer {index} shares the keys of layer {source}, whose heads differ")
        if config.ropes[layer.slides].width != layer.sizes.checked(checkpoint).head_size:
            raise checkpoint.error(f"rope on part of a head is not supported (in layer {index})")
    return config


def _from_gguf(checkpoint: Checkpoint) -> Config:
    keys, lists = checkpoint.settings, ("attention.head_count_kv", "feed_forward_length")
    uniform = {keys.prefix + key: 1 for key in lists}
    full = Decoder.from_gguf(replace(checkpoint, metadata={**checkpoint.metadata, **uniform}), scaled=True, routed=True)
    sliding, size = sliding_layers(checkpoint, keys, full.layers, _PERIOD), keys.integer("attention.key_length_swa")
    keys.expect("attention.value_length_swa", size, feature="a value size other than the key size")
    layers = []
    for index, (kv_heads, width) in enumerate(zip(*(_by_layer(keys, key, full.layers) for key in lists), strict=True)):
        sizes = replace(
            full, kv_heads=kv_heads, ffn_width=width, head_size=size if index in sliding else full.head_size
        )
        layers.append(Layer(sizes, index in sliding, f"blk.{index}.attn_v.weight" in checkpoint.tensors))
    turned = checked_width(keys, keys.integer("rope.dimension_count_swa", size), size)
    return Config(
        layers,
        window=keys.integer("attention.sliding_window"),
        ropes={
            False: Rotary.from_gguf(keys, full.head_size),
            True: Rotary(turned, keys.number("rope.freq_base_swa", 1e4)),
        },
        turning=None,
        shared_layers=keys.integer("attention.shared_kv_layers", 0, least=0),
        input_width=keys.integer("embedding_length_per_layer_input", 0, least=0),
        routed=Routed.from_gguf(keys) if keys.get("expert_count") else None,
        gains=f"blk.0.{GAINS}" in checkpoint.tensors,
        logit_cap=keys.number_or("final_logit_softcapping", 0),
    )


def _by_layer(keys: Settings, key: str, layers: int) -> list[int]:
    values = keys.integers(key) if isinstance(keys.get(key), list) else [keys.integer(key)] * layers
    if len(values) != layers or min(values) < 1:
        raise keys.error(f"the setting {keys.prefix}{key} must have a positive number for each of {layers} layers")
    return values


def _from_hf(checkpoint: Checkpoint) -> Config:
    keys = text_settings(checkpoint, _DEFAULTS)
    keys.expect("hidden_activation", "gelu_pytorch_tanh", feature="this activation")
    keys.expect("attention_bias", False, feature="a bias in attention")
    keys.expect("use_bidirectional_attention", "vision", feature="attention that is not causal")
    usual = Decoder.from_hf(checkpoint, keys, scaled=True, plain=True)
    sliding = set(sliding_layers(checkpoint, keys, usual.layers, _PERIOD)) - {usual.layers - 1}
    shared, keys_alone = keys.integer("num_kv_shared_layers", 0, least=0), keys.flag("attention_k_eq_v", False)
    layers = []
    for index in range(usual.layers):
        sizes = _resized(usual, keys, index, index in sliding)
        wide = index >= usual.layers - shared and keys.flag("use_double_wide_mlp", False)
        sizes = replace(sizes, ffn_width=sizes.ffn_width * (1 + wide))
        layers.append(Layer(sizes, index in sliding, index in sliding or not keys_alone))
    size, rope = layers[-1].sizes.head_size, rope_section(keys).section(FULL)
    if scaling_of(rope) != "proportional":
        raise keys.error(f"this rope scaling is not supported (rope_type is {scaling_of(rope)!r})")
    full = Rotary(checked_width(keys, size, size), rope.number("rope_theta"), rope.number("factor", 1))
    unified, mixture = "unified" in checkpoint.architecture, keys.flag("enable_moe_block", False)
    counts = ("num_experts", "top_k_experts", "moe_intermediate_size")
    return Config(
        layers,
        window=keys.integer("sliding_window", 1024 if unified else 512),
        ropes={False: full, True: Rotary.from_hf(for_kind(keys, SLIDING) or keys, usual.head_size)},
        turning=int(rope.number("partial_rotary_factor", 1) * size // 2),
        shared_layers=shared,
        input_width=0 if unified else keys.integer("hidden_size_per_layer_input", 256, least=0),
        routed=Routed(*map(keys.integer, counts)).checked(keys) if mixture else None,
        gains=True,
        logit_cap=keys.number_or("final_logit_softcapping", 0),
    )


def _resized(usual: Decoder, keys: Settings, index: int, slides: bool) -> Decoder:
    """One layer's heads. Later versions of transformers list them by layer, and earlier ones for all full layers."""
    if keys.get("per_layer_config") is None:
        own = keys.flag("attention_k_eq_v", False) and keys.integer("num_global_key_value_heads", usual.kv_heads)
        return (
            usual
            if slides
            else replace(usual, head_size=keys.integer("global_head_dim", 512), kv_heads=own or usual.kv_heads)
        )
    listed = keys.section("per_layer_config")
    layer = listed.section(next((key for key in listed.values if key.lstrip("0") == str(index).lstrip("0")), ""))
    if others := layer.values.keys() - {"head_dim", "num_key_value_heads"}:
        raise keys.error(f"a layer with its own {min(others)} is not supported (in per_layer_config)")
    head_size, kv_heads = (
        layer.integer("head_dim", usual.head_size),
        layer.integer("num_key_value_heads", usual.kv_heads),
    )
    return replace(usual, head_size=head_size, kv_heads=kv_heads)
