"""From a GGUF or DeepSeek's safetensors to the model. GGUFs differ only in their types and spare keys."""

from functools import partial

import torch
from torch import Tensor

from lanewise.core.kernels.ops import Ops
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import Dialect, Weights
from lanewise.families.deepseek4.builder import Builder
from lanewise.families.deepseek4.config import Config
from lanewise.families.deepseek4.dialects import BIAS, FOR_IMAGES, TABLE, name_in
from lanewise.families.deepseek4.forward import DeepSeek4, Forward
from lanewise.families.deepseek4.kernels import kernels_for
from lanewise.families.deepseek4.kernels.interface import COPIES

_DRAFTERS = {"gguf": "dspark.*", "hf": "mtp.*"}


def load(checkpoint: Checkpoint, ops: Ops, rounded: bool = False) -> DeepSeek4:
    config = Config.read(checkpoint)
    shapes, hashed = config.shapes(), [index for index, layer in enumerate(config.layers) if layer.hashed]
    rename = partial(name_in, checkpoint)
    apart = (rename(f"blk.{index}.{name}") for index in hashed for name in (TABLE, BIAS))
    dialect = Dialect(rename, ignored=(_DRAFTERS[checkpoint.dialect], *FOR_IMAGES, *apart))
    weights = Weights.open(checkpoint, ops, shapes, dialect, config.cuts())
    tables = [_table(checkpoint, config, index).to(ops.device) for index in hashed]

    builder = Builder(weights, config, rounded)
    ones = torch.ones(COPIES * config.width, device=ops.device)
    ties = torch.zeros(checkpoint.held(config.groups), device=ops.device)
    return DeepSeek4(
        ops,
        *weights.embedding_and_output(),
        blocks=builder.blocks(tables),
        state=builder.state,
        max_context=config.max_context,
        config=config,
        forward=Forward(ops, kernels_for(ops), config.eps, ones, ties),
        output_hc=builder.closing_mixer(),
        rounded=rounded,
    )


def load_rounded(checkpoint: Checkpoint, ops: Ops) -> DeepSeek4:
    return load(checkpoint, ops, rounded=True)


def _table(checkpoint: Checkpoint, config: Config, index: int) -> Tensor:
    name, experts = name_in(checkpoint, f"blk.{index}.{TABLE}"), config.layers[index].experts
    table = checkpoint.ids(name, config.vocab, config.used)
    if table.min() < 0 or table.max() >= experts:
        raise checkpoint.error(f"the tensor {name} names an expert that is not among the layer's {experts}")
    return table
