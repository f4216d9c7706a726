"""From a GGUF to the model. The dialects of llama.cpp, ds4, Unsloth and Lucebox differ only in types and spare keys."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lanewise.core.kernels.ops import Ops
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.formats import NVFP4
from lanewise.core.weights.loading import Dialect, Weights
from lanewise.families.deepseek4.builder import Builder
from lanewise.families.deepseek4.config import BIAS, TABLE, Config
from lanewise.families.deepseek4.forward import DeepSeek4, Forward
from lanewise.families.deepseek4.kernels import kernels_for
from lanewise.families.deepseek4.kernels.interface import COPIES

_IGNORED = ("*.exp_probs_b_vl.bias", "dspark.*")  # for images, and a merged drafter


def load(checkpoint: Checkpoint, ops: Ops, rounded: bool = False) -> DeepSeek4:
    config = Config.read(checkpoint)
    shapes, hashed = config.shapes(), [index for index, layer in enumerate(config.layers) if layer.hashed]
    refuse_ambiguous_types(checkpoint, shapes)
    apart = (f"blk.{index}.{name}" for index in hashed for name in (TABLE, BIAS))
    weights = Weights.open(checkpoint, ops, shapes, Dialect(ignored=(*_IGNORED, *apart)))
    tables = [_table(checkpoint, config, index).to(ops.device) for index in hashed]

    builder = Builder(weights, config, rounded)
    ones, ties = torch.ones(COPIES * config.width, device=ops.device), torch.zeros(config.groups, device=ops.device)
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


def refuse_ambiguous_types(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    for name in names:
        if name in checkpoint.tensors and checkpoint.tensors[name].format == NVFP4:
            meaning = "which in this family's files is pulsar's swizzled MXFP4, not NVFP4"
            raise checkpoint.error(f"the tensor {name} has the unsupported type {NVFP4.ggml_id}, {meaning}")


def _table(checkpoint: Checkpoint, config: Config, index: int) -> Tensor:
    name, experts = f"blk.{index}.{TABLE}", config.layers[index].experts
    table = checkpoint.ids(name, config.vocab, config.used)
    if table.min() < 0 or table.max() >= experts:
        raise checkpoint.error(f"the tensor {name} names an expert that is not among the layer's {experts}")
    return table
