"""One step of training, and the learning rate."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lanewise.core.drafters.training.loss import loss_and_gradient
from lanewise.core.drafters.training.network import TrainableDFlash, new_weights
from lanewise.core.drafters.training.recipe import Recipe, compute_type
from lanewise.core.drafters.training.samples import Batch
from lanewise.core.drafters.training.tables import dense_head, rows_of
from lanewise.core.model import Model

_RATE, _RATE_WIDTH = 1.5e-3, 576  # it falls with the root of the width
_WARM_SHARE, _WARM_STEPS = 0.03, 10
_LAST_RATE = 0.02  # of the peak
_DECAY = 0.05


class Trainer:
    """A drafter with its optimiser. A step never waits for the device."""

    def __init__(
        self,
        target: Model,
        recipe: Recipe,
        tap_sizes: Tensor,
        weights: Mapping[str, Tensor] | None = None,
        seed: int = 0,
        gentleness: float = 1.0,
    ) -> None:
        """Without `weights`, it starts from random ones. `gentleness` multiplies the learning rate."""
        self._target, self._dtype = target, compute_type(target.ops)
        self._head = dense_head(target, self._dtype)
        weights = weights or new_weights(recipe.sizes, tap_sizes, self._head, seed)
        self.network = TrainableDFlash(recipe.sizes, recipe.config, weights, tap_sizes)
        self._parameters = list(self.network.parameters.values())
        groups = [
            {"params": [each for each in self._parameters if each.ndim == axes], "weight_decay": decay}
            for axes, decay in ((1, 0.0), (2, _DECAY))
        ]
        self._optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self._peak = gentleness * _RATE * (_RATE_WIDTH / recipe.sizes.width) ** 0.5
        self._losses, self._unread = torch.zeros((), device=target.ops.device), 0
        self.steps = 0

    def step(self, batch: Batch, progress: float) -> None:
        """`progress` is the share of the training time that has gone."""
        self.steps, self._unread = self.steps + 1, self._unread + 1
        warmth = min(self.steps / _WARM_STEPS, max(progress / _WARM_SHARE, _LAST_RATE), 1)
        for group in self._optimiser.param_groups:
            group["lr"] = self._peak * warmth * min(max(2 * (1 - progress), _LAST_RATE), 1)
        hidden = self.hidden(batch).flatten(0, 1)
        loss, gradient = loss_and_gradient(hidden, batch.labels.flatten(0, 1), self._head)
        hidden.backward(gradient)
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimiser.step()
        self._optimiser.zero_grad()
        self._losses += loss

    def hidden(self, batch: Batch) -> Tensor:
        """What the head takes: [sequences, anchors, block size - 1, width]."""
        target, dtype = self._target, self._dtype
        embedded = rows_of(target, target.embedding, batch.inputs.flatten()).unflatten(0, (len(batch.inputs), -1))
        with torch.autocast(embedded.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            return self.network(batch.features.to(dtype), batch.anchors, embedded)

    def mean_loss(self) -> float | None:
        """Of the steps since the last call, if there were any. This waits for the device."""
        loss = float(self._losses) / self._unread if self._unread else None
        self._losses.zero_()
        self._unread = 0
        return loss

    @torch.no_grad()
    def weights(self) -> dict[str, Tensor]:
        """A copy on the host in bfloat16, under the loader's names."""
        return {name: self.network.weight(name).bfloat16().cpu() for name in self.network.parameters}
