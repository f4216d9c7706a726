"""The scorer's sparse attention on a CPU."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lanewise.core.compression.sparse import BLOCK
from lanewise.core.kernels.ops import Ops


def attend(ops: Ops, queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor) -> Tensor:
    """Causal attention over the blocks that are seen: [rows, heads * size]."""
    kv_heads, own, _ = seen.shape
    grouped = queries.view(own, BLOCK, kv_heads, -1, queries.shape[2]).permute(2, 0, 3, 1, 4)
    out = torch.empty_like(grouped)
    for head in range(kv_heads):
        for block, chosen in enumerate(seen[head]):
            blocks = chosen.nonzero()[:, 0]
            k, v = (x[head].unflatten(0, (-1, BLOCK))[blocks].flatten(0, 1)[None, None] for x in (keys, values))
            causal = torch.ones(BLOCK, k.shape[2], dtype=torch.bool).tril(k.shape[2] - BLOCK)
            out[head, block] = scaled_dot_product_attention(grouped[head, block][None], k, v, causal, enable_gqa=True)
    return out.permute(1, 3, 0, 2, 4).reshape(len(queries), -1)
