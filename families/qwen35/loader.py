"""Builds a Qwen3.5 from a GGUF or from safetensors."""

from torch import Tensor

from lanewise.core.kernels.ops import Attention, Ops, Router
from lanewise.core.state.kinds import Pages
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import Weights
from lanewise.core.weights.routed import ROUTER, Routed
from lanewise.core.weights.stacks import DOWNS, GATES, UPS
from lanewise.families.qwen35.config import SHARED_GATE, Config
from lanewise.families.qwen35.dialects import gguf_dialect, hf_dialect, unfused
from lanewise.families.qwen35.forward import AttentionMixer, Block, DeltaMixer, FeedForward, Mixture, Qwen35
from lanewise.families.qwen35.kernels import kernels_for
from lanewise.families.qwen35.kernels.interface import Delta


def load(checkpoint: Checkpoint, ops: Ops) -> Qwen35:
    if checkpoint.dialect == "gguf":
        config = Config.from_gguf(checkpoint)
        checkpoint, dialect = unfused(checkpoint, config), gguf_dialect(checkpoint, config)
    else:
        config = Config.from_hf(checkpoint)
        dialect = hf_dialect(checkpoint, config)
    decoder = config.decoder
    weights = Weights.open(checkpoint, ops, config.shapes(), dialect, config.cuts())

    embedding, output = weights.embedding_and_output()
    frequencies = config.rotary.frequencies().to(ops.device)
    blocks = tuple(
        load_block(weights.block(index), config, recurrent, frequencies)
        for index, recurrent in enumerate(config.recurrent)
    )

    delta = next(block.mixer.delta for block in blocks if isinstance(block.mixer, DeltaMixer))
    delta_layers = tuple(index for index, recurrent in enumerate(config.recurrent) if recurrent)
    attention_layers = tuple(index for index, recurrent in enumerate(config.recurrent) if not recurrent)
    cache = Pages(attention_layers, decoder.cache_width_in(checkpoint), head_size=decoder.head_size)
    kernels = kernels_for(ops)
    conv_inputs, steps, recurrence = delta.state(delta_layers, config.taps, kernels.lag(delta))
    return Qwen35(
        ops=ops,
        kernels=kernels,
        embedding=embedding,
        output=output,
        blocks=blocks,
        config=config,
        output_norm=weights.floats("output_norm.weight"),
        cache=cache,
        conv_inputs=conv_inputs,
        steps=steps,
        recurrence=recurrence,
        state=(cache, conv_inputs, steps, recurrence),
        max_context=decoder.max_context,
        head_size=decoder.head_size,
        eps=decoder.eps,
    )


def load_block(weights: Weights, config: Config, recurrent: bool, frequencies: Tensor) -> Block:
    return Block(
        attn_norm=weights.floats("attn_norm.weight"),
        mixer=_delta_net(weights, config) if recurrent else _attention(weights, config, frequencies),
        post_attention_norm=weights.floats("post_attention_norm.weight"),
        ffn=_mixture(weights, config.routed) if config.routed else _feed_forward(weights),
    )


def _delta_net(weights: Weights, config: Config) -> DeltaMixer:
    key_heads = weights.checkpoint.held(config.key_heads)
    return DeltaMixer(
        inputs=weights.matrix("attn_qkv.weight", "attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight"),
        delta=Delta(
            key_heads=key_heads,
            value_heads=key_heads * config.value_heads // config.key_heads,
            size=config.state_size,
            conv=weights.floats("ssm_conv1d.weight").T.contiguous(),
            a=weights.floats("ssm_a"),
            dt_bias=weights.floats("ssm_dt.bias"),
        ),
        ssm_norm=weights.floats("ssm_norm.weight"),
        output=weights.matrix("ssm_out.weight"),
    )


def _attention(weights: Weights, config: Config, frequencies: Tensor) -> AttentionMixer:
    q_norm, k_norm = weights.floats("attn_q_norm.weight"), weights.floats("attn_k_norm.weight")
    return AttentionMixer(
        inputs=weights.matrix("attn_q.weight", "attn_k.weight", "attn_v.weight"),
        attention=Attention(frequencies, q_norm, k_norm, config.decoder.eps, sections=config.sections),
        output=weights.matrix("attn_output.weight"),
    )


def _feed_forward(weights: Weights, suffix: str = "") -> FeedForward:
    return FeedForward(
        gate_up=weights.matrix(f"ffn_gate{suffix}.weight", f"ffn_up{suffix}.weight"),
        down=weights.matrix(f"ffn_down{suffix}.weight"),
    )


def _mixture(weights: Weights, routed: Routed) -> Mixture:
    with weights.ops.narrowing(None):  # even in a drafter: a router is small, and rounding it changes its choices
        logits = weights.matrix(ROUTER, SHARED_GATE)
    return Mixture(
        logits=logits,
        router=Router(routed.used),
        gate_up=weights.experts(routed.used, GATES, UPS),
        down=weights.experts(routed.used, DOWNS),
        shared=_feed_forward(weights, "_shexp"),
    )
