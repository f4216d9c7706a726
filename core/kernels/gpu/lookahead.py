"""Learns what follows each matmul in a piece of work, so that a recording of it can do that sooner.

It only ever guesses: the results are the same whatever really follows.
"""

import weakref
from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.ops import Matrix, Operand


@dataclass
class Sequel:
    """What followed a matmul."""

    norm: tuple[Tensor, float] | None = None  # the weight and epsilon of a norm of its product, in the very next launch
    weights: Matrix | None = None  # of the next matmul


@dataclass(frozen=True)
class _Product:
    sequel: Sequel
    out: weakref.ref[Tensor]
    launches: int  # once it was written
    normed: Operand | None


class Lookahead:
    def __init__(self) -> None:
        self._sequels: defaultdict[Matrix, Sequel] = defaultdict(Sequel)
        self._last: _Product | None = None

    def sequel(self, weights: Matrix) -> Sequel:
        """A matmul with these weights is next. Returns what followed it the last time."""
        if self._last:
            self._last.sequel.weights = weights
        return self._sequels[weights]

    def norm_after(self, weights: Matrix) -> tuple[Tensor, float] | None:
        """The weight and epsilon of any norm that followed their product the last time."""
        return self._sequels[weights].norm

    def multiplied(self, weights: Matrix, out: Tensor, launches: int, normed: Operand | None) -> None:
        """It was launched, and with it the norm of its sequel if `normed` is given."""
        self._last = _Product(self._sequels[weights], weakref.ref(out), launches, normed)

    def normed(self, x: Tensor, weight: Tensor, eps: float, launches: int) -> Operand | None:
        """A norm is next. Returns its result if that is made already."""
        last = self._last
        if not last or last.out() is not x or last.launches != launches:
            return None
        expected, last.sequel.norm = last.sequel.norm, (weight, eps)
        return last.normed if expected and expected[0] is weight and expected[1] == eps else None

    def interrupt(self) -> None:
        """Whatever comes next does not follow the last matmul: other weights are read first, or the work has ended."""
        self._last = None
