"""Builds a Qwen3 from a GGUF or from safetensors, which differ in their names alone."""

from dataclasses import replace

from torch import Tensor

from lanewise.core.kernels.ops import Attention, Ops
from lanewise.core.state.kinds import Pages
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.loading import HF_NAMES, Dialect, Weights, hf_renamer, in_blocks
from lanewise.core.weights.rotary import Rotary
from lanewise.families.qwen3.forward import Block, Qwen3

_HF_HEAD_SIZE = 128  # what transformers assumes where a config is silent, whatever the width


def load(checkpoint: Checkpoint, ops: Ops) -> Qwen3:
    decoder, rotary, dialect = _from_gguf(checkpoint) if checkpoint.dialect == "gguf" else _from_hf(checkpoint)
    if rotary.width != decoder.head_size:
        raise checkpoint.error(f"rope on part of a head ({rotary.width} of {decoder.head_size}) is not supported")
    weights = Weights.open(checkpoint, ops, tensor_shapes(decoder), dialect)

    frequencies = rotary.frequencies().to(ops.device)
    cache = Pages(tuple(range(decoder.layers)), decoder.cache_width, head_size=decoder.head_size)
    embedding, output = weights.embedding_and_output()
    return Qwen3(
        ops=ops,
        embedding=embedding,
        output=output,
        blocks=tuple(_block(weights.block(index), frequencies, decoder.eps) for index in cache.layers),
        output_norm=weights.floats("output_norm.weight"),
        cache=cache,
        state=(cache,),
        max_context=decoder.max_context,
        head_size=decoder.head_size,
        eps=decoder.eps,
    )


def tensor_shapes(decoder: Decoder) -> dict[str, Shape]:
    norms: dict[str, Shape] = {
        "attn_norm.weight": (decoder.width,),
        "attn_q_norm.weight": (decoder.head_size,),
        "attn_k_norm.weight": (decoder.head_size,),
        "ffn_norm.weight": (decoder.width,),
    }
    block = norms | decoder.attention_shapes() | decoder.ffn_shapes()
    return decoder.outer_shapes() | in_blocks([block] * decoder.layers)


def _block(weights: Weights, frequencies: Tensor, eps: float) -> Block:
    q_norm, k_norm = weights.floats("attn_q_norm.weight"), weights.floats("attn_k_norm.weight")
    return Block(
        attn_norm=weights.floats("attn_norm.weight"),
        attn_qkv=weights.matrix("attn_q.weight", "attn_k.weight", "attn_v.weight"),
        attention=Attention(frequencies, q_norm, k_norm, eps),
        attn_output=weights.matrix("attn_output.weight"),
        ffn_norm=weights.floats("ffn_norm.weight"),
        ffn_gate_up=weights.matrix("ffn_gate.weight", "ffn_up.weight"),
        ffn_down=weights.matrix("ffn_down.weight"),
    )


def _from_gguf(checkpoint: Checkpoint) -> tuple[Decoder, Rotary, Dialect]:
    keys, decoder = checkpoint.settings, Decoder.from_gguf(checkpoint)
    keys.expect("attention.sliding_window", 0, feature="a sliding window")
    return decoder, Rotary.from_gguf(keys, decoder.head_size), Dialect()


def _from_hf(checkpoint: Checkpoint) -> tuple[Decoder, Rotary, Dialect]:
    config = checkpoint.settings
    config.expect("use_sliding_window", False, feature="a sliding window")
    decoder = replace(Decoder.from_hf(checkpoint, config), head_size=config.integer("head_dim", _HF_HEAD_SIZE))
    return decoder, Rotary.from_hf(config, decoder.head_size), Dialect(hf_renamer("model.", HF_NAMES))
