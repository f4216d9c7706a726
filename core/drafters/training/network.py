"""DFlash's forward in torch, for many blocks of many sequences at once. It computes what `dflash/network.py` does."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from lanewise.core.drafters.dflash.config import Config
from lanewise.core.drafters.dflash.dialects import FC, HIDDEN_NORM
from lanewise.core.drafters.dflash.sizes import Sizes
from lanewise.core.weights.rotary import Rotary

OUTPUT_NORM = "output_norm.weight"

_DEVIATION = 0.02
_LOGIT_DEVIATION = 2.0  # of a new drafter's
# cuDNN's attention is left out, since it plans anew for every length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Turns = tuple[Tensor, Tensor]  # cosines and sines [sequences, rows, 1, head size / 2]


def new_weights(sizes: Sizes, tap_sizes: Tensor, head: Tensor, seed: int) -> dict[str, Tensor]:
    """Random weights, under the loader's names, that suit the sizes of the taps and of the head's rows."""
    generator, weights = torch.Generator(head.device).manual_seed(seed), {}
    for name, shape in sizes.shapes().items():
        values = weights[name] = torch.ones(shape, device=head.device)
        if len(shape) > 1:
            adds_to_residual = name.endswith(("attn_output.weight", "ffn_down.weight"))
            values.normal_(0, _DEVIATION / (4 * sizes.layers if adds_to_residual else 1), generator=generator)
    weights[FC] /= tap_sizes
    weights[OUTPUT_NORM] *= _LOGIT_DEVIATION / head.norm(dim=1).float().mean()
    return weights


class TrainableDFlash:
    """A DFlash's weights as float32 parameters.

    Taps differ in size by orders of magnitude, and so do heads. So the projection and the last norm are trained in
    units of their own, in which one learning rate suits all weights.
    """

    def __init__(self, sizes: Sizes, config: Config, weights: Mapping[str, Tensor], tap_sizes: Tensor) -> None:
        """Takes the tensors over. `tap_sizes` is the usual size of each of the projection's inputs."""
        self.sizes, self.config = sizes, config
        self._units = {
            FC: _rms(weights[FC] * tap_sizes) / _DEVIATION / tap_sizes,
            OUTPUT_NORM: _rms(weights[OUTPUT_NORM]),
        }
        self.parameters = {
            name: (values.div_(self._units[name]) if name in self._units else values).requires_grad_()
            for name, values in weights.items()
        }
        rotary, yarn = Rotary(sizes.head_size, config.rope_base), config.yarn
        self._frequencies = (yarn.frequencies(rotary) if yarn else rotary.frequencies()).to(tap_sizes.device)
        self._magnitude = yarn.magnitude if yarn else 1.0

    def weight(self, name: str) -> Tensor:
        """As a file holds it."""
        return self.parameters[name] * self._units[name] if name in self._units else self.parameters[name]

    def __call__(self, features: Tensor, anchors: Tensor, embedded: Tensor) -> Tensor:
        """The head's input for each masked row: [sequences, anchors, block size - 1, width].

        `features` is [sequences, tokens, taps * width], `anchors` the position of each block's first row, and
        `embedded` the blocks' rows, [sequences, anchors * block size, width].
        """
        config, (sequences, tokens, _) = self.config, features.shape
        own = (anchors[..., None] + torch.arange(config.block_size, device=anchors.device)).flatten(1)
        every = torch.cat([torch.arange(tokens, device=anchors.device).expand(sequences, -1), own], 1)
        angles = every[..., None, None].float() * self._frequencies
        turns = self._magnitude * angles.cos(), self._magnitude * angles.sin()
        kinds = [(config.slides(index), config.is_causal(index)) for index in range(config.layers)]
        masks = {kind: self._mask(own, every, *kind) for kind in set(kinds)}

        context, x = self._norm(self._linear(features, FC), HIDDEN_NORM), embedded
        for index, kind in enumerate(kinds):
            block = f"blk.{index}."
            x = x + self._attend(block, self._norm(x, block + "attn_norm.weight"), context, turns, masks[kind])
            u = self._norm(x, block + "ffn_norm.weight")
            hidden = functional.silu(self._linear(u, block + "ffn_gate.weight"))
            x = x + self._linear(hidden * self._linear(u, block + "ffn_up.weight"), block + "ffn_down.weight")
        return self._norm(x.unflatten(1, (-1, config.block_size))[:, :, 1:], OUTPUT_NORM)

    def _mask(self, own: Tensor, every: Tensor, slides: bool, causal: bool) -> Tensor:
        """[sequences, 1, rows, keys]. A row sees its own block, and the context strictly before the block's anchor.

        The anchor's own taps do not exist yet when serving, and would give the first label away.
        """
        size, rows = self.config.block_size, torch.arange(own.shape[1], device=own.device)
        before = every[:, None, : -len(rows)] < (own - rows % size)[..., None]
        together = (rows[:, None] // size == rows // size).expand(len(own), -1, -1)
        seen, distances = torch.cat([before, together], 2), own[..., None] - every[:, None]
        if slides:
            seen &= distances < self.config.window
        if causal:
            seen &= distances >= 0
        return seen.unsqueeze(1)

    def _attend(self, block: str, u: Tensor, context: Tensor, turns: Turns, mask: Tensor) -> Tensor:
        def heads(x: Tensor, part: str) -> Tensor:
            return torch.unflatten(self._linear(x, f"{block}attn_{part}.weight"), 2, (-1, self.sizes.head_size))

        both, group = torch.cat([context, u], 1), self.sizes.heads // self.sizes.kv_heads
        q = _turned(self._norm(heads(u, "q"), block + "attn_q_norm.weight"), turns)
        k = _turned(self._norm(heads(both, "k"), block + "attn_k_norm.weight"), turns)
        k, v = (x[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (k, heads(both, "v")))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        with sdpa_kernel(_ATTENTION):
            mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        return self._linear(mixed.transpose(1, 2).flatten(2), block + "attn_output.weight")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, self.weight(name))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        """In float32, and then rounded once for all the products that take it."""
        normed = functional.rms_norm(x.float(), x.shape[-1:], self.weight(name), self.config.eps)
        kind = x.device.type
        return normed.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else normed


def _turned(x: Tensor, turns: Turns) -> Tensor:
    """Heads [sequences, rows, heads, size], whose rows are the last of those that `turns` covers."""
    (cos, sin), (first, second) = (turn[:, -x.shape[1] :] for turn in turns), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt().clamp_min(1e-12)
