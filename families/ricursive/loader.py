"""Builds a Ripple from a GGUF or from safetensors. Both hold the same values, under different names."""

from dataclasses import replace

import torch
from torch import Tensor

from lanewise.core.kernels.ops import Ops
from lanewise.core.model.plain import normed_attention
from lanewise.core.state.kinds import Pages, Ring, caches_for
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.cuts import FFN_CUTS, Cut, attention_cuts
from lanewise.core.weights.loading import HF_NAMES, Dialect, Weights, hf_renamer, role
from lanewise.families.ricursive.config import GATE, LAMBDA, OTHER_LAMBDA, Config
from lanewise.families.ricursive.forward import Block, Ricursive
from lanewise.families.ricursive.kernels import kernels_for

_HF_NAMES = HF_NAMES | {
    GATE: "self_attn.g_proj.weight",
    LAMBDA: "self_attn.value_res_lambda",
    "post_attention_norm.weight": "post_attention_layernorm.weight",
    "ffn_norm.weight": "pre_feedforward_layernorm.weight",
    "post_ffw_norm.weight": "post_feedforward_layernorm.weight",
}


def load(checkpoint: Checkpoint, ops: Ops) -> Ricursive:
    config = Config.from_gguf(checkpoint) if checkpoint.dialect == "gguf" else Config.from_hf(checkpoint)
    decoder = config.decoder
    cuts = attention_cuts(decoder.kv_heads) | {GATE: Cut(decoder.kv_heads)} | FFN_CUTS
    weights = Weights.open(checkpoint, ops, config.shapes(), _dialect(checkpoint), cuts)

    embedding, output = weights.embedding_and_output()
    caches = caches_for(config.sliding, decoder.cache_width_in(checkpoint), config.window, decoder.head_size)
    return Ricursive(
        ops=ops,
        kernels=kernels_for(ops),
        embedding=embedding,
        scaled_embedding=replace(embedding, parts=(embedding.parts[0].times(config.embedding_scale),)),
        output=output,
        blocks=tuple(_block(weights.block(index), config, index, cache) for index, cache in enumerate(caches)),
        output_norm=weights.floats("output_norm.weight"),
        state=tuple(dict.fromkeys(caches)),
        max_context=decoder.max_context,
        head_size=decoder.head_size,
        eps=decoder.eps,
    )


def _dialect(checkpoint: Checkpoint) -> Dialect:
    if checkpoint.dialect == "hf":
        return Dialect(hf_renamer("model.", _HF_NAMES))
    if OTHER_LAMBDA in map(role, checkpoint.tensors):
        return Dialect(lambda name: name.replace(LAMBDA, OTHER_LAMBDA))
    return Dialect()


def _block(weights: Weights, config: Config, index: int, cache: Pages | Ring) -> Block:
    attention = normed_attention(weights, config.rotary, None, config.decoder.eps)
    return Block(
        attn_norm=weights.floats("attn_norm.weight"),
        value_shares=_value_shares(weights, config),
        attn_qk_gate=weights.matrix("attn_q.weight", "attn_k.weight", *[GATE] * config.gated),
        attn_v=weights.matrix("attn_v.weight"),
        attention=attention if config.sliding[index] else attention.unturned(),
        cache=cache,
        attn_output=weights.matrix("attn_output.weight"),
        post_attention_norm=weights.floats("post_attention_norm.weight"),
        ffn_norm=weights.floats("ffn_norm.weight"),
        ffn_gate_up=weights.matrix("ffn_gate.weight", "ffn_up.weight"),
        clamp=config.clamps[index],
        ffn_down=weights.matrix("ffn_down.weight"),
        post_ffw_norm=weights.floats("post_ffw_norm.weight"),
    )


def _value_shares(weights: Weights, config: Config) -> Tensor:
    if not config.value_residual:
        return torch.tensor([0.0, 1.0], device=weights.ops.device)
    logit = weights.floats(LAMBDA).double()
    return torch.cat([-logit, logit]).sigmoid().float()
