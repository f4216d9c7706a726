"""Builds an Acme from safetensors."""

from torch import Tensor

from acme.forward import Acme, Block
from lanewise.core.kernels.ops import Attention, Ops
from lanewise.core.state.kinds import Pages
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.loading import HF_NAMES, Dialect, Weights, hf_renamer, in_blocks
from lanewise.core.weights.rotary import Rotary


def load(checkpoint: Checkpoint, ops: Ops) -> Acme:
    decoder = Decoder.from_hf(checkpoint, checkpoint.settings)
    rotary, dialect = Rotary.from_hf(checkpoint.settings, decoder.head_size), Dialect(hf_renamer("model.", HF_NAMES))
    weights = Weights.open(checkpoint, ops, tensor_shapes(decoder), dialect)

    frequencies = rotary.frequencies().to(ops.device)
    cache = Pages(tuple(range(decoder.layers)), decoder.cache_width, head_size=decoder.head_size)
    embedding, output = weights.embedding_and_output()
    return Acme(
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
