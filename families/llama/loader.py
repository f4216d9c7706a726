"""Builds a Llama from a GGUF or from safetensors."""

from dataclasses import dataclass

from lanewise.core.kernels.ops import Attention, Ops
from lanewise.core.state.caches import caches_for
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.loading import HF_NAMES, Dialect, Weights, hf_renamer, in_blocks, unpermuted
from lanewise.core.weights.rotary import Rotary
from lanewise.families.llama.forward import Block, Llama

_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling, as a GGUF holds it
_MISTRAL_WINDOW = 4096  # what transformers assumes where a config is silent


@dataclass(frozen=True)
class Config:
    decoder: Decoder
    rotary: Rotary
    window: int  # 0 where attention sees every token
    dialect: Dialect


def load(checkpoint: Checkpoint, ops: Ops) -> Llama:
    config = _from_gguf(checkpoint) if checkpoint.dialect == "gguf" else _from_hf(checkpoint)
    decoder = config.decoder
    if config.rotary.width != decoder.head_size:
        raise checkpoint.error(
            f"rope on part of a head ({config.rotary.width} of {decoder.head_size}) is not supported"
        )
    has_divisors = checkpoint.dialect == "gguf" and _DIVISORS in checkpoint.tensors
    weights = Weights.open(checkpoint, ops, _shapes(decoder, has_divisors), config.dialect)

    frequencies = config.rotary.frequencies().to(ops.device)
    if has_divisors:
        frequencies /= weights.floats(_DIVISORS)
    slides = 0 < config.window < decoder.max_context
    cache, *_ = caches_for([slides] * decoder.layers, decoder.cache_width, config.window, decoder.head_size)
    embedding, output = weights.embedding_and_output()
    return Llama(
        ops=ops,
        embedding=embedding,
        output=output,
        blocks=tuple(_block(weights.block(index)) for index in cache.layers),
        output_norm=weights.floats("output_norm.weight"),
        attention=Attention(frequencies),
        cache=cache,
        state=(cache,),
        max_context=decoder.max_context,
        head_size=decoder.head_size,
        eps=decoder.eps,
    )


def _block(weights: Weights) -> Block:
    return Block(
        attn_norm=weights.floats("attn_norm.weight"),
        attn_qkv=weights.matrix("attn_q.weight", "attn_k.weight", "attn_v.weight"),
        attn_output=weights.matrix("attn_output.weight"),
        ffn_norm=weights.floats("ffn_norm.weight"),
        ffn_gate_up=weights.matrix("ffn_gate.weight", "ffn_up.weight"),
        ffn_down=weights.matrix("ffn_down.weight"),
    )


def _shapes(decoder: Decoder, has_divisors: bool) -> dict[str, Shape]:
    norms: dict[str, Shape] = {"attn_norm.weight": (decoder.width,), "ffn_norm.weight": (decoder.width,)}
    block = norms | decoder.attention_shapes() | decoder.ffn_shapes()
    shapes = decoder.outer_shapes() | in_blocks([block] * decoder.layers)
    if has_divisors:
        shapes[_DIVISORS] = (decoder.head_size // 2,)
    return shapes


def _from_gguf(checkpoint: Checkpoint) -> Config:
    keys, decoder = checkpoint.settings, Decoder.from_gguf(checkpoint)
    dialect = Dialect(fixes=unpermuted(decoder.head_size))
    window = keys.integer("attention.sliding_window", 0, least=0)
    return Config(decoder, Rotary.from_gguf(keys, decoder.head_size), window, dialect)


def _from_hf(checkpoint: Checkpoint) -> Config:
    config = checkpoint.settings
    decoder = Decoder.from_hf(checkpoint, config)
    window = 0
    if checkpoint.architecture == "mistral":
        window = config.integer("sliding_window", 0 if "sliding_window" in config.values else _MISTRAL_WINDOW)
        uniform = ["sliding_attention" if window else "full_attention"] * decoder.layers
        config.expect("layer_types", uniform, feature="a window in only some layers")
    elif config.get("sliding_window"):
        config.expect("use_sliding_window", False, feature="a sliding window")
    dialect = Dialect(hf_renamer("model.", HF_NAMES), ignored=("*.rotary_emb.inv_freq",))
    return Config(decoder, Rotary.from_hf(config, decoder.head_size), window, dialect)
