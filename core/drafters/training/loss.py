"""The loss of a batch of blocks, and its gradient, without ever holding all their logits."""

import torch
from torch import Tensor

from lanewise.core.drafters.training.recipe import SLICE_LOGITS

NO_LABEL = -1


@torch.no_grad()
def loss_and_gradient(hidden: Tensor, labels: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted mean of the rows' cross-entropies, and its gradient by `hidden` [blocks, rows, width].

    A row's weight is what it adds to the block's expected run of right guesses, as in D-PACE. The head is frozen,
    so each slice's gradient is one more product, and no logits are kept for a backward pass.
    """
    blocks = max(SLICE_LOGITS // (labels.shape[1] * len(head)), 1)
    losses, weights, gradients = [], [], []
    for x, wanted in zip(hidden.split(blocks), labels.split(blocks), strict=True):
        chances = (x.to(head.dtype) @ head.T).softmax(-1)
        places = wanted.clamp_min(0)[..., None]
        right = chances.gather(-1, places).float()
        chances.scatter_(-1, places, (right - 1).to(chances.dtype))
        reached = ((0.5 + 0.5 * right[..., 0]) * (wanted != NO_LABEL)).cumprod(1)
        weights.append(reached.flip(1).cumsum(1).flip(1))
        losses.append(-right[..., 0].clamp_min(1e-30).log())
        gradients.append(chances @ head)
    shares = (weight := torch.cat(weights)) / weight.sum()
    return (shares * torch.cat(losses)).sum(), (shares[..., None] * torch.cat(gradients)).to(hidden.dtype)
