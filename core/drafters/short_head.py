"""A drafter's head without the rarer tokens of a large vocabulary. It is a view of the whole one, and takes no memory.

Tokenizers number their tokens roughly by frequency. The large ones begin with English and code, and end with control
tokens.
"""

from dataclasses import fields, replace
from typing import Any, TypeVar

from lanewise.core.drafters.models import DraftNetwork
from lanewise.core.model import Model
from lanewise.core.weights.matrices import Matrix, Packed

N = TypeVar("N", bound=DraftNetwork)

FIRST, LAST = 100_352, 1024  # tokens that are kept at either end
_TILE = 64  # rows, by which both back ends lay weights out


def skipped_by(network: DraftNetwork) -> range:
    """The tokens that its short head lacks. There is no such head unless it saves a third."""
    head = getattr(_holder(network), "output", None)
    if type(head) is not Matrix or len(head.parts) > 1:
        return range(0)
    skipped = range(FIRST, (head.rows - LAST) // _TILE * _TILE)
    return skipped if 3 * len(skipped) > head.rows else range(0)


def shortened(network: N, skipped: range) -> N:
    """The network with a head that lacks these tokens."""
    if not skipped:
        return network
    holder = _holder(network)
    (whole,) = holder.output.parts
    parts = _rows(whole, 0, skipped.start), _rows(whole, skipped.stop, whole.rows)
    short = replace(holder, output=Matrix(parts, (whole.rows - len(skipped),)))
    own = {field.name: short for field in fields(network) if getattr(network, field.name) is holder}
    return replace(network, **own) if own else short


def _holder(network: DraftNetwork) -> Any:
    """Whatever has the head as its `output`: a model within the network, or else the network itself."""
    members = (getattr(network, field.name) for field in fields(network))
    return next((member for member in members if isinstance(member, Model)), network)


def _rows(weights: Packed, start: int, stop: int) -> Packed:
    """A view of some rows. Tensors of two dimensions or fewer are tables, which all rows share."""
    tiles = slice(start // _TILE, -(-stop // _TILE))
    tensors = tuple(tensor[tiles] if tensor.ndim > 2 else tensor for tensor in weights.tensors)
    return replace(weights, rows=stop - start, tensors=tensors)
