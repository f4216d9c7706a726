"""Builds Gemma 4 from a GGUF or from safetensors."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from lanewise.core.kernels.ops import Attention, Matrix, Ops, Router
from lanewise.core.model.plain import ROPE_DIVISORS
from lanewise.core.state.kinds import Pages, Ring
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import HF_NAMES, Dialect, Weights
from lanewise.core.weights.routed import ROUTER, Routed
from lanewise.core.weights.stacks import DOWNS, GATES, HF_STACK_NAMES, UPS
from lanewise.core.weights.text_part import text_dialect
from lanewise.families.gemma4.config import (
    EXPERT_NORMS,
    GAINS,
    PROJECTION,
    PROJECTION_NORM,
    ROUTER_NORM,
    SCALE,
    TABLE,
    Config,
    read_config,
)
from lanewise.families.gemma4.forward import Block, Gemma4, LayerInput, Mixture

_HF_NAMES = HF_NAMES | {
    **{stack: name.removeprefix("mlp.") for stack, name in HF_STACK_NAMES.items()},
    TABLE: "embed_tokens_per_layer.weight",
    PROJECTION: "per_layer_model_projection.weight",
    PROJECTION_NORM: "per_layer_projection_norm.weight",
    "post_attention_norm.weight": "post_attention_layernorm.weight",
    "ffn_norm.weight": "pre_feedforward_layernorm.weight",
    "post_ffw_norm.weight": "post_feedforward_layernorm.weight",
    **{name: name.replace("ffw_norm", "feedforward_layernorm") for name in EXPERT_NORMS},
    ROUTER: "router.proj.weight",
    ROUTER_NORM: "router.scale",
    GAINS: "router.per_expert_scale",
    "inp_gate.weight": "per_layer_input_gate.weight",
    "proj.weight": "per_layer_projection.weight",
    "post_norm.weight": "post_per_layer_input_norm.weight",
    SCALE: "layer_scalar",
}


def load(checkpoint: Checkpoint, ops: Ops) -> Gemma4:
    config = read_config(checkpoint)
    decoder, share = config.decoder, checkpoint.share
    if share and 0 < len(share.layers) < decoder.layers and (config.shared_layers or config.input_width):
        raise checkpoint.error("its layers share keys or embeddings, so they cannot be split between devices")
    weights = Weights.open(checkpoint, ops, config.shapes(), _dialect(checkpoint, config))

    frequencies = {slides: rotary.frequencies().to(ops.device) for slides, rotary in config.ropes.items()}
    if config.turning is None:
        frequencies[False] /= weights.floats(ROPE_DIVISORS)
    else:
        frequencies[False][config.turning :] = 0
    caches, (embedding, output) = _caches(config), weights.embedding_and_output()
    return Gemma4(
        ops=ops,
        embedding=embedding.times(decoder.width**0.5),
        output=output,
        blocks=tuple(
            _block(weights, config, index, frequencies[layer.slides], caches)
            for index, layer in enumerate(config.layers)
        ),
        layer_tables=_layer_tables(weights, config) if config.input_width and (not share or share.layers) else (),
        output_norm=weights.floats("output_norm.weight"),
        zeros=torch.zeros(decoder.width, device=ops.device),
        state=tuple(dict.fromkeys(caches.values())),
        max_context=decoder.max_context,
        eps=decoder.eps,
        logit_cap=config.logit_cap,
    )


def _dialect(checkpoint: Checkpoint, config: Config) -> Dialect:
    """Some files hold keys and values for the layers that share those of others."""
    dialect = Dialect() if checkpoint.dialect == "gguf" else text_dialect(checkpoint, _HF_NAMES)
    shared = [index for index in range(len(config.layers)) if config.source(index) != index]
    idle = [dialect.rename(f"blk.{index}.attn_{part}.weight") for index in shared for part in ("k", "v", "k_norm")]
    return replace(dialect, ignored=(*dialect.ignored, *idle))


def _caches(config: Config) -> dict[int, Pages | Ring]:
    """The cache of each layer that writes one."""
    alike = defaultdict(list)
    for index, layer in enumerate(config.layers):
        if config.source(index) == index:
            alike[layer.slides, layer.sizes.cache_width, layer.sizes.head_size].append(index)
    kinds = [
        Ring(tuple(own), width, config.window, size) if slides else Pages(tuple(own), width, head_size=size)
        for (slides, width, size), own in alike.items()
    ]
    return {index: kind for kind in kinds for index in kind.layers}


def _block(whole: Weights, config: Config, index: int, frequencies: Tensor, caches: dict[int, Pages | Ring]) -> Block:
    weights, layer, source = whole.block(index), config.layers[index], config.source(index)
    assert source is not None
    parts = "q" if source != index else "qkv" if layer.values else "qk"
    q_norm = weights.floats("attn_q_norm.weight") * layer.sizes.head_size**0.5  # as the scores have no scale
    k_norm = weights.floats("attn_k_norm.weight") if "k" in parts else q_norm
    return Block(
        attn_norm=weights.floats("attn_norm.weight"),
        attn_inputs=weights.matrix(*(f"attn_{part}.weight" for part in parts)),
        attention=Attention(frequencies, q_norm, k_norm, layer.sizes.eps, normed_values=True),
        cache=caches[source],
        source=source,
        attn_output=weights.matrix("attn_output.weight"),
        attn_post_norm=weights.floats("post_attention_norm.weight"),
        ffn_norm=weights.floats("ffn_norm.weight"),
        ffn_gate_up=weights.matrix("ffn_gate.weight", "ffn_up.weight"),
        ffn_down=weights.matrix("ffn_down.weight"),
        mixture=_mixture(weights, config, config.routed) if config.routed else None,
        ffn_post_norm=weights.floats("post_ffw_norm.weight"),
        layer_input=_layer_input(whole, config, index) if config.input_width else None,
        scale=weights.floats(SCALE),
    )


def _mixture(weights: Weights, config: Config, routed: Routed) -> Mixture:
    dense_norm, norm, post_norm = map(weights.floats, EXPERT_NORMS)
    with weights.ops.narrowing(None):  # even in a drafter: a router is small, and rounding it changes its choices
        logits = weights.matrix(ROUTER)
    return Mixture(
        dense_norm=dense_norm,
        router_norm=weights.floats(ROUTER_NORM) * config.decoder.width**-0.5,
        logits=logits,
        router=Router(routed.used, gains=weights.floats(GAINS) if config.gains else None),
        norm=norm,
        gate_up=weights.experts(routed.used, GATES, UPS),
        down=weights.experts(routed.used, DOWNS),
        post_norm=post_norm,
    )


def _layer_input(whole: Weights, config: Config, index: int) -> LayerInput:
    weights, rows = whole.block(index), slice(index * config.input_width, (index + 1) * config.input_width)
    return LayerInput(
        projection=whole.ops.pack(whole.stored(PROJECTION).take(rows)).times(config.decoder.width**-0.5),
        norm=whole.floats(PROJECTION_NORM),
        mean=torch.full((1,), 2**-0.5, device=whole.ops.device),
        gate=weights.matrix("inp_gate.weight"),
        output=weights.matrix("proj.weight"),
        post_norm=weights.floats("post_norm.weight"),
    )


def _layer_tables(weights: Weights, config: Config) -> tuple[Matrix, ...]:
    """The one table of the file, cut into each layer's columns."""
    table = weights.stored(TABLE)
    if config.input_width % table.format.block:
        raise weights.checkpoint.error(f"a layer's part of {TABLE} is not whole {table.format.name} blocks")
    tables = []
    for columns in table.data.chunk(len(config.layers), 1):
        tables.append(weights.ops.pack(replace(table, data=columns.contiguous())).times(config.input_width**0.5))
        weights.ops.may_spill(tables[-1], traffic=0)
    return tuple(tables)
