"""One prompt's way through the scorer: a layer at a time, and within a layer a few rows at a time.

A token's score is the attention that the prompt's last tokens would pay it if there were no positions: the most in any
layer and head, averaged over those tokens. Nothing here keeps the promise, so torch does what the back end cannot.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from lanewise.core.compression import sparse
from lanewise.core.compression.sparse import BLOCK
from lanewise.core.kernels.ops import Attention, Ops
from lanewise.core.model import Model, matrices_of

ASKERS = 8  # the last tokens, whose attention is the score
LONGEST = 160 << 10  # tokens; a prompt of 128K, and room for a coarser tokenizer

_LIBRARY_BYTES = 64 << 20  # torch's own workspace for matmuls

Attend = Callable[[Tensor, Tensor, Tensor, Attention], Tensor]


def _step_rows(model: Model) -> int:
    return min(model.ops.scorer_rows, max(model.max_context // 4 // BLOCK, 1) * BLOCK)


def _section_rows(model: Model) -> int:
    """A prompt is read in sections that do not see each other, so that no position is beyond the model's training."""
    return max(min(model.max_context, LONGEST) // _step_rows(model), 1) * _step_rows(model)


def peak_bytes(model: Model) -> int:
    """An upper bound on what reading the longest prompt takes."""
    ops, rows, matrices, width = model.ops, _step_rows(model), matrices_of(model.blocks), model.embedding.columns
    kv_heads, questions, size = _questions(model, 0, torch.zeros(ASKERS, width, device=ops.device)).shape
    whole = 4 * LONGEST * (width + 2 * kv_heads * questions + 4 * ASKERS)  # the residual, logits, weights and scores
    cache = 2 * kv_heads * size * _section_rows(model) * ops.cache_type.itemsize
    step = 4 * rows * 3 * max(matrix.rows + matrix.columns for matrix in matrices)
    return whole + cache + step + max(ops.scratch_bytes(matrix, rows) for matrix in matrices) + _LIBRARY_BYTES


def read(model: Model, tokens: Sequence[int], bos: int | None = None) -> Generator[None, None, Tensor]:
    """Yields after each step, and returns a score for each token."""
    ops, count, rows, section = model.ops, len(tokens), _step_rows(model), _section_rows(model)
    ids = torch.tensor([*tokens, *[0] * (-count % rows)], dtype=torch.int32)
    starts = [0, *range(len(ids) % section or section, len(ids), section)]  # the last, with the question, is full
    if bos is not None:
        ids[starts] = bos
    x = ops.embed(model.embedding, ids.to(ops.device))
    askers = torch.arange(count - ASKERS, count, device=ops.device)
    unseen = torch.arange(len(ids), device=ops.device) > askers[:, None]
    scores = torch.zeros(ASKERS, len(ids), device=ops.device)
    last = (count - 1 - starts[-1]) // BLOCK

    for index in range(len(model.blocks)):
        questions = _questions(model, index, x[count - ASKERS : count])
        logits = x.new_empty(*questions.shape[:2], len(ids))
        for start, end in zip(starts, [*starts[1:], len(ids)], strict=True):
            dense = range(last - 1, last + 1) if end == len(ids) else range(0)
            cache = _Section(ops, questions, logits[..., start:end], dense if count >= sparse.SPARSE_FROM else None)
            for part in x[start:end].split(rows):
                part.copy_(_layer(model, index, part, cache.attend))
                yield
            del cache
        logits = logits.view(-1, ASKERS, len(ids)).masked_fill_(unseen, -math.inf)
        scores = torch.maximum(scores, logits.softmax(2).amax(0))
        del logits
    return scores.mean(0)[:count]


class _Section:
    """One layer's keys and values in one section. It fills `logits` with the questions' for each key."""

    def __init__(self, ops: Ops, questions: Tensor, logits: Tensor, dense: range | None) -> None:
        (kv_heads, _, size), tokens = questions.shape, logits.shape[2]
        self._questions, self._logits, self._length = questions, logits, 0
        self._dense = range(tokens // BLOCK) if dense is None else dense
        self._keys, self._values = ops.empty(2, kv_heads, tokens, size, dtype=ops.cache_type)
        self._means = ops.empty(kv_heads, tokens // BLOCK, size)
        self._kernel: Callable[..., Tensor] = partial(ops.own_kernels(__package__).attend, ops)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        start, end = self._length, self._length + len(q)
        q, k = _normed(q, attention.q_norm, attention), _normed(k, attention.k_norm, attention)
        self._logits[..., start:end] = self._questions @ k.permute(1, 2, 0)
        angles = torch.arange(start, end, device=q.device)[:, None, None] * attention.frequencies
        turn = partial(_turn, cos=angles.cos(), sin=angles.sin())
        queries = turn(q, self._keys.new_empty(q.shape))
        turn(k, self._keys[:, start:end].transpose(0, 1))
        self._values[:, start:end] = v.transpose(0, 1)
        blocks = self._keys[:, start:end].unflatten(1, (-1, BLOCK))
        self._means[:, start // BLOCK : end // BLOCK] = blocks.mean(2, dtype=torch.float32)
        self._length = end
        seen = sparse.choose_blocks(queries, self._means[:, : end // BLOCK], self._dense)
        return self._kernel(queries, self._keys, self._values, seen)


def _questions(model: Model, index: int, x: Tensor) -> Tensor:
    """These rows' queries in a layer, scaled but not turned: [kv heads, heads of each * rows, size]."""
    found = []

    def note(q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        scaled = _normed(q, attention.q_norm, attention) / math.sqrt(q.shape[2])
        found.append(scaled.transpose(0, 1).reshape(k.shape[1], -1, q.shape[2]))
        return q.new_zeros(len(q), q[0].numel())

    _layer(model, index, x, note)
    return found[0]


@dataclass(frozen=True)
class _Diverted:
    """A back end with another attention."""

    ops: Ops
    other: Attend

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention, *state: object) -> Tensor:
        return self.other(q, k, v, attention)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ops, name)


def _layer(model: Model, index: int, x: Tensor, attend: Attend) -> Tensor:
    """The family's own forward, in which nothing but attention looks at the layout or the pools."""
    nothing: Any = defaultdict(lambda: None)
    return replace(model, ops=cast(Ops, _Diverted(model.ops, attend))).layer(index, x, nothing, nothing)


def _normed(x: Tensor, weight: Tensor | None, attention: Attention) -> Tensor:
    return x if weight is None else rms_norm(x, weight.shape, weight, attention.eps)


def _turn(x: Tensor, out: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (a, b), (low, high) = x.chunk(2, 2), out.chunk(2, 2)
    torch.addcmul(a * cos, b, sin, value=-1, out=low)
    torch.addcmul(b * cos, a, sin, out=high)
    return out
