"""Builds a SmolLM3 from a GGUF or from safetensors."""

from dataclasses import dataclass, replace

from lanewise.core.kernels.ops import Attention, Ops
from lanewise.core.state.kinds import Pages
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.loading import HF_NAMES, Dialect, Weights, hf_renamer, in_blocks, unpermuted
from lanewise.core.weights.rotary import Rotary, rope_section, scaling_of
from lanewise.core.weights.yarn import Yarn
from lanewise.families.smollm3.forward import Block, SmolLM3

_NOPE_STEP = 4  # a GGUF has no key for it
_HF_DEFAULTS = {"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True}  # those of transformers


@dataclass(frozen=True)
class Config:
    decoder: Decoder
    rotary: Rotary
    yarn: Yarn | None
    turning: list[bool]  # for each layer, whether it has rope
    dialect: Dialect


def load(checkpoint: Checkpoint, ops: Ops) -> SmolLM3:
    config = _from_gguf(checkpoint) if checkpoint.dialect == "gguf" else _from_hf(checkpoint)
    decoder, rotary, yarn = config.decoder, config.rotary, config.yarn
    if rotary.width != decoder.head_size:
        raise checkpoint.error(f"rope on part of a head ({rotary.width} of {decoder.head_size}) is not supported")
    if yarn and rotary.base <= 1:
        raise checkpoint.error(f"YaRN needs a rope base above 1, not {rotary.base:g}")
    weights = Weights.open(checkpoint, ops, _shapes(decoder), config.dialect)

    turned = Attention((yarn.frequencies(rotary) if yarn else rotary.frequencies()).to(ops.device))
    kinds = {True: (turned, yarn.magnitude if yarn else 1.0), False: (turned.unturned(), 1.0)}
    cache = Pages(tuple(range(decoder.layers)), decoder.cache_width, head_size=decoder.head_size)
    embedding, output = weights.embedding_and_output()
    return SmolLM3(
        ops=ops,
        embedding=embedding,
        output=output,
        blocks=tuple(_block(weights.block(index), *kinds[turns]) for index, turns in enumerate(config.turning)),
        output_norm=weights.floats("output_norm.weight"),
        cache=cache,
        state=(cache,),
        max_context=decoder.max_context,
        head_size=decoder.head_size,
        eps=decoder.eps,
    )


def _block(weights: Weights, attention: Attention, magnitude: float) -> Block:
    """A rotation is linear, so the projections of queries and keys can carry YaRN's magnitude."""
    q, k, v = (weights.stored(f"attn_{part}.weight") for part in "qkv")
    return Block(
        attn_norm=weights.floats("attn_norm.weight"),
        attn_qkv=weights.ops.pack(replace(q, scale=q.scale * magnitude), replace(k, scale=k.scale * magnitude), v),
        attention=attention,
        attn_output=weights.matrix("attn_output.weight"),
        ffn_norm=weights.floats("ffn_norm.weight"),
        ffn_gate_up=weights.matrix("ffn_gate.weight", "ffn_up.weight"),
        ffn_down=weights.matrix("ffn_down.weight"),
    )


def _shapes(decoder: Decoder) -> dict[str, Shape]:
    norms: dict[str, Shape] = {"attn_norm.weight": (decoder.width,), "ffn_norm.weight": (decoder.width,)}
    block = norms | decoder.attention_shapes() | decoder.ffn_shapes()
    return decoder.outer_shapes() | in_blocks([block] * decoder.layers)


def _from_gguf(checkpoint: Checkpoint) -> Config:
    keys, decoder = checkpoint.settings, Decoder.from_gguf(checkpoint)
    rotary = Rotary.from_gguf(keys, decoder.head_size, yarn=True)
    yarn = Yarn.from_gguf(keys) if keys.get("rope.scaling.type") == "yarn" else None
    turning = _by_step(decoder.layers, _NOPE_STEP)
    return Config(decoder, rotary, yarn, turning, Dialect(fixes=unpermuted(decoder.head_size)))


def _from_hf(checkpoint: Checkpoint) -> Config:
    checkpoint = replace(checkpoint, metadata={**_HF_DEFAULTS, **checkpoint.metadata})
    config = checkpoint.settings
    decoder, rope = Decoder.from_hf(checkpoint, config), rope_section(config)
    if config.get("sliding_window"):
        config.expect("use_sliding_window", False, feature="a sliding window")
    rotary = Rotary.from_hf(config, decoder.head_size, yarn=True)
    yarn = Yarn.from_hf(rope) if scaling_of(rope) == "yarn" else None
    turning = _by_step(decoder.layers, config.integer("no_rope_layer_interval", _NOPE_STEP))
    if config.get("no_rope_layers") is not None:  # in spite of its name, 1 stands for rope
        turning = list(map(bool, config.integers("no_rope_layers")[: decoder.layers]))
    if len(turning) < decoder.layers:
        raise config.error(f"the setting no_rope_layers has {len(turning)} values for {decoder.layers} layers")
    return Config(decoder, rotary, yarn, turning, Dialect(hf_renamer("model.", HF_NAMES)))


def _by_step(layers: int, step: int) -> list[bool]:
    return [(index + 1) % step != 0 for index in range(layers)]
