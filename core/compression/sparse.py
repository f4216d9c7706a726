"""The scorer's attention, in which a block of queries sees only some blocks of keys (FlashPrefill, arXiv 2603.06199).

Queries are [rows, heads, size], and keys and values [kv heads, tokens, size]. Rows and tokens are whole blocks.
"""

import math

import torch
from torch import Tensor

BLOCK = 128
SPARSE_FROM = 32768  # tokens of a prompt
MOST = 32  # blocks that a block sees

_FIRST, _NEAREST = 2, 4  # blocks that it always sees
_ALPHA = 0.12  # of the best block's weight, that any other must have


def choose_blocks(queries: Tensor, means: Tensor, dense: range) -> Tensor:
    """Which blocks each block sees: bool [kv heads, query blocks, blocks]. The queries are the last of the blocks.

    `means` holds each block's mean key, [kv heads, blocks, size]. The blocks in `dense` see all before them.
    """
    (kv_heads, blocks, size), own = means.shape, len(queries) // BLOCK
    pooled = queries.view(own, BLOCK, kv_heads, -1, size).mean((1, 3), dtype=torch.float32).transpose(0, 1)
    block = torch.arange(blocks, device=means.device)
    age = block[-own:, None] - block
    past = age >= 0
    logits = (pooled @ means.mT).masked_fill_(~past, -math.inf)
    strong = logits >= logits.amax(2, keepdim=True) + math.log(_ALPHA) * math.sqrt(size)
    always = past & ((age < _NEAREST) | (block < _FIRST))
    best = logits.masked_fill_(always, math.inf).argsort(dim=2, descending=True, stable=True)[..., :MOST]
    seen = torch.zeros_like(strong).scatter_(2, best, True) & (strong | always)
    seen[:, max(dense.start - (blocks - own), 0) : max(dense.stop - (blocks - own), 0)] = True
    return seen & past
