"""From a file of its own, or from the target's, to a DSpark. Its sizes are the target's, but for its experts' count."""

from dataclasses import replace
from functools import partial

import torch
from torch.nn.functional import pad

from lanewise.core.drafters.models import DrafterSettings
from lanewise.core.errors import SetupError
from lanewise.core.model import Model
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.formats import F32, Stored
from lanewise.core.weights.loading import EMBEDDING, OUTPUT, Dialect, Weights, in_blocks, role
from lanewise.families.deepseek4.builder import Builder
from lanewise.families.deepseek4.config import Config, Layer, expert_counts
from lanewise.families.deepseek4.dialects import BIAS, FOR_IMAGES, HF_OUTER_NAMES, name_in
from lanewise.families.deepseek4.dspark.forms import (
    CONF_PROJ,
    MAIN_NORM,
    MAIN_PROJ,
    MARKOV_W1,
    MARKOV_W2,
    Form,
    form_of,
)
from lanewise.families.deepseek4.dspark.network import DSpark
from lanewise.families.deepseek4.forward import DeepSeek4

_LONGEST_BLOCK = 32
_SPARE = (EMBEDDING, OUTPUT, "*.confidence.bias", *FOR_IMAGES)  # the target's tables, and a zero
_BESIDE = ("blk.*", "output_*", "layers.*", *HF_OUTER_NAMES.values())  # the rest of a target that it is merged into


def load_dspark(checkpoint: Checkpoint, target: Model, settings: DrafterSettings) -> DSpark | None:
    """None if the file holds none."""
    assert isinstance(target, DeepSeek4)
    if (form := form_of(checkpoint)) is None:
        return None
    config, taps = _config(checkpoint, form, target.config, settings), form.taps(checkpoint)
    block_size = form.block_size(checkpoint)
    noise_token = form.noise_token(checkpoint) if settings.mask_token is None else settings.mask_token
    if not taps or not all(0 <= tap < len(target.blocks) for tap in taps):
        raise checkpoint.error(f"it taps the layers {list(taps)}, but the target has {len(target.blocks)}")
    if noise_token >= config.vocab:
        raise checkpoint.error(f"its noise token {noise_token} is not among the target's {config.vocab}")
    if block_size > _LONGEST_BLOCK:
        raise checkpoint.error(f"a block of {block_size} is not supported (at most {_LONGEST_BLOCK})")

    rename = partial(form.rename, stages=len(config.layers))
    merged = form.stage != "blk" and name_in(checkpoint, EMBEDDING) in checkpoint.tensors
    shapes = dspark_shapes(config, len(taps), checkpoint.info(rename(MARKOV_W1)).columns)
    shapes = {
        name: shape
        for name, shape in shapes.items()
        if form.biased or role(name) != BIAS or rename(name) in checkpoint.tensors
    }
    dialect = Dialect(rename, ignored=_SPARE + _BESIDE * merged, own_settings=False)
    weights = Weights.open(checkpoint, target.ops, shapes, dialect)

    ops, builder = target.ops, Builder(weights, config, target.rounded, causal=False)
    halves = weights.floats(CONF_PROJ).tensor_split([config.width], 1)
    with ops.narrowing(None):
        conf_hidden, conf_markov = (ops.pack(Stored(F32, half.clone().view(torch.uint8))) for half in halves)
    return DSpark(
        name="DSpark" if merged else checkpoint.name,
        ops=ops,
        state=builder.state,
        taps=taps,
        feature_width=len(taps) * config.width,
        block_size=block_size,
        mask_token=noise_token,
        vocab=config.vocab,
        forward=target.forward,
        embedding=target.embedding,
        output=target.output,
        main_proj=weights.matrix(MAIN_PROJ),
        main_norm=weights.floats(MAIN_NORM),
        context_kv=weights.matrix(*(f"blk.{stage}.attn_kv.weight" for stage in range(len(config.layers)))),
        stages=builder.blocks(),
        output_hc=builder.closing_mixer(),
        markov_w1=pad(weights.floats(MARKOV_W1), (0, 0, 1, 0)),
        markov_w2=weights.matrix(MARKOV_W2),
        conf_hidden=conf_hidden,
        conf_markov=conf_markov,
    )


def dspark_shapes(config: Config, taps: int, rank: int) -> dict[str, Shape]:
    """`config` has the stages for its layers."""
    return {
        MAIN_PROJ: (config.width, taps * config.width),
        MAIN_NORM: (config.width,),
        **in_blocks(map(config.block_shapes, config.layers)),
        **config.closing_shapes(),
        **dict.fromkeys((MARKOV_W1, MARKOV_W2), (config.vocab, rank)),
        CONF_PROJ: (1, config.width + rank),
    }


def _config(checkpoint: Checkpoint, form: Form, target: Config, settings: DrafterSettings) -> Config:
    if settings.window == 0:
        raise SetupError("--drafter-window 0 does not apply to a DSpark, which always has a window")
    limits = target.layers[-1].limit, target.layers[-1].shared_limit
    rename = partial(form.rename, stages=(stages := form.stages(checkpoint)))
    counts = [expert_counts(checkpoint, rename, stage, target.used) for stage in range(stages)]
    return replace(
        target,
        layers=tuple(Layer(0, False, *own, *limits) for own in counts),
        window=settings.window or target.window,
        rotary=replace(target.rotary, base=settings.rope_base or target.rotary.base),
    )
