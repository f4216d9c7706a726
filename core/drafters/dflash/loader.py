"""Builds a DFlash for a target, or says why the two do not belong together."""

from lanewise.core.drafters.dflash.config import NO_MASK, Config, Defaults
from lanewise.core.drafters.dflash.dialects import FC, HIDDEN_NORM, design_of, dialect_of
from lanewise.core.drafters.dflash.network import DFlash, Layer
from lanewise.core.drafters.dflash.sizes import Sizes
from lanewise.core.drafters.models import DrafterSettings
from lanewise.core.kernels.layout import BLOCK
from lanewise.core.model import Model
from lanewise.core.model.plain import normed_attention
from lanewise.core.state.kinds import Pages, Ring, caches_for
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import Weights
from lanewise.core.weights.rotary import Rotary


def load_dflash(checkpoint: Checkpoint, target: Model, settings: DrafterSettings, defaults: Defaults) -> DFlash | None:
    """None if the checkpoint holds something else."""
    if (dialect := dialect_of(checkpoint)) is None:
        return None
    if (design := design_of(checkpoint)) != "DFlash":
        raise checkpoint.error(f"{design} drafters are not supported for this target; use a DFlash one")
    sizes = Sizes.of(checkpoint, dialect)
    config = config_for(checkpoint, sizes, target, settings, defaults)
    return build_dflash(Weights.open(checkpoint, target.ops, sizes.shapes(), dialect), sizes, config, target)


def build_dflash(weights: Weights, sizes: Sizes, config: Config, target: Model) -> DFlash:
    indices, rotary = range(sizes.layers), Rotary(sizes.head_size, config.rope_base)
    caches = caches_for([config.slides(index) for index in indices], sizes.cache_width, config.window)
    return DFlash(
        name=weights.checkpoint.name,
        ops=target.ops,
        state=tuple(dict.fromkeys(caches)),
        taps=config.taps,
        feature_width=sizes.taps * sizes.width,
        block_size=config.block_size,
        mask_token=config.mask_token,
        embedding=target.embedding,
        output=target.output,
        fc=weights.matrix(FC),
        hidden_norm=weights.floats(HIDDEN_NORM),
        context_kv=weights.matrix(*(f"blk.{index}.attn_{part}.weight" for part in "kv" for index in indices)),
        layers=tuple(
            _layer(weights.block(index), config, rotary, config.is_causal(index), caches[index]) for index in indices
        ),
        output_norm=weights.floats("output_norm.weight"),
        head_size=sizes.head_size,
        eps=config.eps,
        config=config,
    )


def config_for(
    checkpoint: Checkpoint, sizes: Sizes, target: Model, settings: DrafterSettings, defaults: Defaults
) -> Config:
    """Refuses a drafter that contradicts itself, or that was made for another target."""
    read = Config.from_gguf if checkpoint.dialect == "gguf" else Config.from_hf
    config = read(checkpoint, sizes, len(target.blocks), defaults).overridden(settings)
    if cause := _fault(config, sizes) or _mismatch(config, sizes, target):
        raise checkpoint.error(cause)
    return config


def _fault(config: Config, sizes: Sizes) -> str | None:
    if config.layers != sizes.layers:
        return f"it claims {config.layers:,} layers, but holds {sizes.layers}"
    if len(config.taps) != sizes.taps:
        return f"it names {len(config.taps):,} taps, but its projection takes {sizes.taps}"
    if not 2 <= config.block_size <= BLOCK:
        return f"a block size of {config.block_size:,} is not supported, only 2 to {BLOCK}"
    if not config.rope_base > 1:
        return f"its rotary base must be more than 1, not {config.rope_base:g}; set --drafter-rope-base"
    return None


def _mismatch(config: Config, sizes: Sizes, target: Model) -> str | None:
    width, depth, vocab = target.embedding.columns, len(target.blocks), target.vocab
    if sizes.width != width:
        return f"this drafter is for a target of width {sizes.width}, not {width}"
    if config.target_layers not in (None, depth):
        return f"this drafter is for a target of {config.target_layers} layers, not {depth}"
    if config.vocab not in (None, vocab):
        return f"this drafter is for a target of {config.vocab} tokens, not {vocab}"
    if strays := [tap for tap in config.taps if not 0 <= tap < depth]:
        return f"this drafter taps layer {strays[0]}, but the target's layers are 0 to {depth - 1}"
    if config.mask_token == NO_MASK:
        return "it does not name its mask token; set --drafter-mask-token"
    if not 0 <= config.mask_token < vocab:
        return f"the mask token {config.mask_token} is not among the target's {vocab}; set --drafter-mask-token"
    return None


def _layer(weights: Weights, config: Config, rotary: Rotary, causal: bool, cache: Pages | Ring) -> Layer:
    return Layer(
        attn_norm=weights.floats("attn_norm.weight"),
        attn_qkv=weights.matrix("attn_q.weight", "attn_k.weight", "attn_v.weight"),
        attention=normed_attention(weights, rotary, config.yarn, config.eps, causal),
        cache=cache,
        attn_output=weights.matrix("attn_output.weight"),
        ffn_norm=weights.floats("ffn_norm.weight"),
        ffn_gate_up=weights.matrix("ffn_gate.weight", "ffn_up.weight"),
        ffn_down=weights.matrix("ffn_down.weight"),
    )
