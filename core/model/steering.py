"""Changes to a layer's activations, which steer a model's replies. Each works row by row."""

import hashlib
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.ops import Ops, each_row


@dataclass(frozen=True, eq=False)
class Edit:
    """Each row loses its part along each direction in turn, times that one's scale, and then gains the vector."""

    directions: tuple[tuple[Tensor, float], ...] = ()
    vector: Tensor | None = None

    def apply(self, ops: Ops, x: Tensor) -> Tensor:
        for direction, scale in self.directions:
            x = ops.deflect(x, direction, scale)
        return x if self.vector is None else ops.add(x, each_row(self.vector, len(x)))

    def fingerprint(self) -> str:
        directions = [(_digest(direction), scale) for direction, scale in self.directions]
        return f"{directions} {None if self.vector is None else _digest(self.vector)}"


@dataclass(frozen=True, eq=False)
class Steering:
    """One layer's edits: of each sublayer's output before it joins the residual, and of what the layer passes on."""

    attention: Edit = Edit()
    ffn: Edit = Edit()
    passed_on: Edit = Edit()

    def fingerprint(self) -> str:
        return "; ".join(edit.fingerprint() for edit in (self.attention, self.ffn, self.passed_on))


UNSTEERED = Steering()


def _digest(values: Tensor) -> str:
    return hashlib.sha256(values.cpu().numpy().data).hexdigest()
