"""The target's embedding and head, which a drafter borrows and never trains."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lanewise.core.kernels.ops import Matrix
from lanewise.core.model import Model

_ROWS = 4096  # that are decoded at a time
_MASK_CHOICES = 64


def rows_of(target: Model, table: Matrix, tokens: Tensor) -> Tensor:
    """Float32 rows of a table, decoded by the kernels that serve it, whatever its format."""
    return target.ops.embed(table, tokens.to(target.ops.device, torch.int32).contiguous())


def dense_head(target: Model, dtype: torch.dtype) -> Tensor:
    """[vocab, width], less its mean row. That moves all of a row's logits alike, to where bfloat16 is finer."""
    head = torch.empty(target.vocab, target.output.columns, dtype=dtype, device=target.ops.device)
    parts = torch.arange(target.vocab).split(_ROWS)
    mean = torch.stack([rows_of(target, target.output, part).sum(0) for part in parts]).sum(0) / target.vocab
    for part, out in zip(parts, head.split(_ROWS), strict=True):
        out.copy_(rows_of(target, target.output, part) - mean)
    return head


def choose_mask(target: Model, unused: Sequence[int]) -> int:
    """Of the last ids that text never has, the one whose embedding is of the most usual size: padding may be zero."""
    choices = list(unused or range(target.vocab))[-_MASK_CHOICES:]
    some = torch.arange(0, target.vocab, max(target.vocab // _ROWS, 1))
    usual = rows_of(target, target.embedding, some).norm(dim=1).median()
    return choices[int((rows_of(target, target.embedding, torch.tensor(choices)).norm(dim=1) - usual).abs().argmin())]
