"""Builds a Laguna from a GGUF or from safetensors."""

from lanewise.core.kernels.ops import Attention, Ops, Router
from lanewise.core.model.plain import normed_attention
from lanewise.core.state.kinds import Pages, Ring, caches_for
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.cuts import FFN_CUTS, Cut, attention_cuts
from lanewise.core.weights.loading import Weights
from lanewise.core.weights.routed import ROUTER
from lanewise.core.weights.stacks import DOWNS, GATES, UPS
from lanewise.families.laguna.config import Config
from lanewise.families.laguna.dialects import BIAS, GATE, dialect_of
from lanewise.families.laguna.forward import Block, Dense, Laguna, Sparse
from lanewise.families.laguna.kernels import kernels_for


def load(checkpoint: Checkpoint, ops: Ops) -> Laguna:
    dialect = dialect_of(checkpoint)
    config = (Config.from_gguf if checkpoint.dialect == "gguf" else Config.from_hf)(checkpoint, dialect)
    decoder = config.decoder
    cuts = attention_cuts(decoder.kv_heads) | {GATE: Cut(decoder.kv_heads, padded=True)} | FFN_CUTS
    weights = Weights.open(checkpoint, ops, config.shapes(), dialect, cuts)

    embedding, output = weights.embedding_and_output()
    sliding = [layer.slides for layer in config.layers]
    caches = caches_for(sliding, decoder.cache_width_in(checkpoint), config.window, decoder.head_size)
    blocks = []
    for index, layer in enumerate(config.layers):
        own, rope = weights.block(index), config.ropes[layer.slides]
        attention = normed_attention(own, rope.rotary, rope.yarn, decoder.eps)
        ffn = _sparse(own, config) if layer.sparse else load_dense(own)
        blocks.append(load_block(own, attention, caches[index], ffn))
    return Laguna(
        ops=ops,
        kernels=kernels_for(ops),
        embedding=embedding,
        output=output,
        blocks=tuple(blocks),
        output_norm=weights.floats("output_norm.weight"),
        state=tuple(dict.fromkeys(caches)),
        max_context=decoder.max_context,
        head_size=decoder.head_size,
        eps=decoder.eps,
    )


def load_block(weights: Weights, attention: Attention, cache: Pages | Ring, ffn: Dense | Sparse) -> Block:
    return Block(
        attn_norm=weights.floats("attn_norm.weight"),
        attn_inputs=weights.matrix("attn_q.weight", GATE, "attn_k.weight", "attn_v.weight"),
        gates=weights.rows(GATE),
        attention=attention,
        cache=cache,
        attn_output=weights.matrix("attn_output.weight"),
        ffn_norm=weights.floats("ffn_norm.weight"),
        ffn=ffn,
    )


def load_dense(weights: Weights) -> Dense:
    return Dense(weights.matrix("ffn_gate.weight", "ffn_up.weight"), weights.matrix("ffn_down.weight"))


def _sparse(weights: Weights, config: Config) -> Sparse:
    used = config.routed.used
    return Sparse(
        inputs=weights.matrix(ROUTER, "ffn_gate_shexp.weight", "ffn_up_shexp.weight"),
        router=Router(used, "sigmoid", weights.floats(BIAS), config.routed_scale),
        gate_up_exps=weights.experts(used, GATES, UPS),
        down_exps=weights.experts(used, DOWNS),
        down_shexp=weights.matrix("ffn_down_shexp.weight"),
    )
