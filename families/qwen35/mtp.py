"""The MTP head that comes with a Qwen3.5: from the final state at one token, and the next token, the one after."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from lanewise.core.drafters.models import StepNetwork
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Matrix
from lanewise.core.state.kinds import Pages, Pools
from lanewise.core.weights.blocks import decode
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.formats import F32, Stored
from lanewise.core.weights.loading import EMBEDDING, Weights, block_of, role
from lanewise.families.qwen35.dialects import mtp_dialect
from lanewise.families.qwen35.forward import Qwen35
from lanewise.families.qwen35.loader import load_block

_EH_PROJ = "nextn.eh_proj.weight"
_TABLES = ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")  # if present, in place of the target's
_NORM = "nextn.shared_head_norm.weight"  # likewise


@dataclass(frozen=True, eq=False)
class MtpHead(StepNetwork):
    target_norm: Tensor
    enorm: Tensor
    hnorm: Tensor
    e_proj: Matrix  # the columns of eh_proj that take the embedding
    h_proj: Matrix  # and those that take the features
    body: Qwen35  # of one attention block

    def features(self, tapped: Tensor) -> Tensor:
        return rms_norm(tapped, [self.feature_width], self.target_norm, self.body.eps)

    def fed_back(self, residual: Tensor) -> Tensor:
        return rms_norm(residual, [self.feature_width], self.body.output_norm, self.body.eps)

    def step(self, features: Tensor, layout: Layout, pools: Pools) -> tuple[Tensor, Tensor]:
        ops, body = self.ops, self.body
        x = ops.matmul(ops.norm(body.embed(layout), self.enorm, body.eps), self.e_proj)
        x = ops.matmul(ops.norm(features, self.hnorm, body.eps), self.h_proj, residual=x)
        x = ops.take(body.layer(0, x, layout, pools), layout.outputs)
        return body.head(x), x


def load_mtp(checkpoint: Checkpoint, target: Qwen35, name: str) -> MtpHead | None:
    """None if the checkpoint holds no head."""
    ops, config, decoder = target.ops, target.config, target.config.decoder
    prefix, dialect = f"blk.{decoder.layers}.", mtp_dialect(checkpoint)
    if dialect.rename(prefix + _EH_PROJ) not in checkpoint.tensors:
        return None
    tables = [table for table in _TABLES if dialect.rename(prefix + table) in checkpoint.tensors]
    shapes = config.mtp_shapes() | {prefix + table: (decoder.vocab, decoder.width) for table in tables}
    if dialect.rename(prefix + _NORM) not in checkpoint.tensors:
        del shapes[prefix + _NORM]
    weights = Weights.open(checkpoint, ops, shapes, dialect).block(decoder.layers)

    embedding, output = (
        weights.matrix(table) if table in tables else borrowed
        for table, borrowed in zip(_TABLES, (target.embedding, target.output), strict=True)
    )
    cache = Pages((0,), decoder.cache_width)
    body = replace(
        target,
        embedding=embedding,
        output=output,
        blocks=(load_block(weights, config, recurrent=False, frequencies=config.rotary.frequencies().to(ops.device)),),
        output_norm=weights.floats(_NORM) if prefix + _NORM in shapes else target.output_norm,
        cache=cache,
        state=(cache,),
    )
    e_proj, h_proj = map(ops.pack, _halves(weights.stored(_EH_PROJ)))
    return MtpHead(
        name=name,
        ops=ops,
        state=body.state,
        taps=(decoder.layers - 1,),
        feature_width=decoder.width,
        target_norm=target.output_norm,
        enorm=weights.floats("nextn.enorm.weight"),
        hnorm=weights.floats("nextn.hnorm.weight"),
        e_proj=e_proj,
        h_proj=h_proj,
        body=body,
    )


def load_mtp_file(checkpoint: Checkpoint, target: Qwen35) -> MtpHead | None:
    """A GGUF that holds a head without its model; otherwise None. Its copies of the target's tables stay unread."""
    heads = [block_of(name) or 0 for name in checkpoint.tensors if role(name) == _EH_PROJ]
    if not heads or any(block_of(name) == 0 for name in checkpoint.tensors):
        return None
    decoder = target.config.decoder
    if (layers := min(heads)) != decoder.layers:
        raise checkpoint.error(f"this MTP head is for a target of {layers} layers, not {decoder.layers}")
    if (width := checkpoint.info(f"blk.{layers}.{_EH_PROJ}").rows) != decoder.width:
        raise checkpoint.error(f"this MTP head is for a target of width {width}, not {decoder.width}")
    if EMBEDDING in checkpoint.tensors and (vocab := checkpoint.info(EMBEDDING).rows) != decoder.vocab:
        raise checkpoint.error(f"this MTP head is for a target of {vocab} tokens, not {decoder.vocab}")
    return load_mtp(checkpoint, target, checkpoint.name)


def _halves(stored: Stored) -> list[Stored]:
    """The left and right columns. A matrix whose middle falls inside a block has to be decoded first."""
    if stored.columns // 2 % stored.format.block:
        stored = Stored(F32, decode(stored).contiguous().view(torch.uint8))
    return [Stored(stored.format, half.contiguous(), stored.scale) for half in stored.data.chunk(2, 1)]
