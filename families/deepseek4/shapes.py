"""DeepSeek-V4-Flash's shapes, in the types of ds4's 2-bit files, for measuring speed on random weights."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from lanewise.core.weights.checkpoint import Shape, TensorInfo
from lanewise.core.weights.formats import F16, F32, I32, IQ2_XXS, Q2_K, Q8_0, Format
from lanewise.core.weights.loading import EMBEDDING, role
from lanewise.core.weights.rotary import Rotary
from lanewise.core.weights.routed import ROUTER, SPREADING, Routed
from lanewise.core.weights.stacks import DOWNS, GATES, UPS
from lanewise.core.weights.synthetic import Blueprint
from lanewise.core.weights.yarn import Yarn
from lanewise.families.deepseek4.config import INDEXED, PLAIN, Config, Layer
from lanewise.families.deepseek4.dialects import BIAS, TABLE
from lanewise.families.deepseek4.dspark.forms import PULSAR
from lanewise.families.deepseek4.dspark.loader import dspark_shapes

MARKOV_RANK, TAPS = 256, (40, 41, 42)

_EXPERT_FORMATS = {GATES: IQ2_XXS, UPS: IQ2_XXS, DOWNS: Q2_K}
_UNQUANTISED = (EMBEDDING, ROUTER, "_fn", "compressor", "indexer", "markov", "conf_proj")
_ZEROS = ("_base.weight", "attn_sinks.weight", BIAS)  # every other vector is of ones


def flash(experts: int) -> Config:
    ratios = (0, 0, *(INDEXED, PLAIN) * 20, INDEXED)
    return Config(
        vocab=129_280,
        width=4096,
        layers=tuple(Layer(ratio, index < 3, experts, experts, 10.0, 10.0) for index, ratio in enumerate(ratios)),
        max_context=1_048_576,
        eps=1e-6,
        heads=64,
        head_size=512,
        query_rank=1024,
        groups=8,
        group_rank=1024,
        window=128,
        index_heads=64,
        index_size=128,
        index_count=512,
        rotary=Rotary(64, 1e4),
        far_rotary=Rotary(64, 1.6e5),
        yarn=Yarn(16.0, 65_536, fast=32.0, slow=1.0, magnitude=1.0),
        used=6,
        ffn_width=2048,
        shared_width=2048,
        routed_scale=1.5,
        rounds=20,
        delta=1e-6,
    )


def blueprint(config: Config, taps: tuple[int, ...] = ()) -> Blueprint:
    """With taps, a DSpark of three stages is merged into it."""
    tensors, settings = _typed(config.shapes()), _settings(config)
    if taps:
        stages = replace(config, layers=(replace(config.layers[-1], ratio=0, hashed=False),) * 3)
        drafter = _typed(dspark_shapes(stages, len(taps), MARKOV_RANK))
        tensors |= {PULSAR.rename(name, len(stages.layers)): info for name, info in drafter.items()}
        settings |= {PULSAR.taps_key: list(taps), PULSAR.noise_key: config.vocab - 1}
    constants = {name: float(not name.endswith(_ZEROS)) for name, info in tensors.items() if len(info.shape) == 1}
    tables = {f"blk.{index}.{TABLE}": layer.experts for index, layer in enumerate(config.layers) if layer.hashed}
    tensors |= dict.fromkeys(tables, TensorInfo(I32, (config.vocab, config.used)))
    return Blueprint("deepseek4", settings, tensors, constants, deviations=SPREADING, id_counts=tables)


def _typed(shapes: Mapping[str, Shape]) -> dict[str, TensorInfo]:
    def format_of(name: str, shape: Shape) -> Format:
        if len(shape) == 1:
            return F32
        return F16 if any(part in name for part in _UNQUANTISED) else _EXPERT_FORMATS.get(role(name), Q8_0)

    return {name: TensorInfo(format_of(name, shape), shape) for name, shape in shapes.items()}


def _settings(config: Config) -> dict[str, object]:
    return {
        "block_count": len(config.layers),
        "context_length": config.max_context,
        "embedding_length": config.width,
        "attention.head_count": config.heads,
        "attention.key_length": config.head_size,
        "attention.q_lora_rank": config.query_rank,
        "attention.output_group_count": config.groups,
        "attention.output_lora_rank": config.group_rank,
        "attention.sliding_window": config.window,
        "attention.layer_norm_rms_epsilon": config.eps,
        "attention.indexer.head_count": config.index_heads,
        "attention.indexer.key_length": config.index_size,
        "attention.indexer.top_k": config.index_count,
        "attention.compress_ratios": [layer.ratio for layer in config.layers],
        "attention.compress_rope_freq_base": config.far_rotary.base,
        "rope.dimension_count": config.rotary.width,
        "rope.freq_base": config.rotary.base,
        "rope.scaling.factor": config.yarn.stretch,
        "rope.scaling.original_context_length": config.yarn.context,
        **Routed(config.layers[0].experts, config.used, config.ffn_width).gguf_settings(),
        "expert_weights_scale": config.routed_scale,
        "hash_layer_count": sum(layer.hashed for layer in config.layers),
        "swiglu_clamp_exp": [layer.limit for layer in config.layers],
        "hyper_connection.sinkhorn_iterations": config.rounds,
        "hyper_connection.epsilon": config.delta,
    }


SYNTHETIC = {
    "deepseek4-flash-half": partial(blueprint, flash(experts=128)),
    "deepseek4-flash": partial(blueprint, flash(experts=256), TAPS),
}
