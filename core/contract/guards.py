"""Watches the memory around a kernel: its inputs, the bytes beside its tensors, and what it leaves unwritten."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lanewise.core.contract.verdicts import Breach

_MARGIN = 4096  # bytes; a multiple of every alignment that a kernel is compiled for
_ALLOCATORS = (torch.empty, torch.empty_like, Tensor.new_empty)


class Lender:
    """Hands a kernel its inputs, and trusts it."""

    @contextmanager
    def lend(self, rows: Sequence[Tensor], *others: object) -> Iterator[Sequence[Tensor]]:
        """Yields the row inputs to launch with. `others` hold the other tensors that the kernel may only read."""
        yield rows


class Guard(Lender, TorchFunctionMode):
    """Within it, every tensor that is allocated without values is filled with a poison byte, and lies between more."""

    def __init__(self, poison: int, gap: int) -> None:
        super().__init__()
        self._poison = poison
        self._gap = gap  # poisoned values after the last axis of each row input
        self._margins: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        return self._poisoned(result) if func in _ALLOCATORS and result.numel() else result

    @contextmanager
    def lend(self, rows: Sequence[Tensor], *others: object) -> Iterator[Sequence[Tensor]]:
        lent = [self._spaced(tensor) for tensor in rows]
        watched = [(tensor, tensor.clone()) for tensor in _tensors((lent, others))]
        yield lent
        if not all(same_bytes(*pair) for pair in watched):
            raise Breach("an input was written to")

    def check(self) -> None:
        if any(bool((margin != self._poison).any()) for margin in _by_device(self._margins)):
            raise Breach("guard bytes were written to")

    def _poisoned(self, like: Tensor) -> Tensor:
        room = torch.full((like.nbytes + 2 * _MARGIN,), self._poison, dtype=torch.uint8, device=like.device)
        self._margins += [room[:_MARGIN], room[-_MARGIN:]]
        return room[_MARGIN:-_MARGIN].view(like.dtype).view(like.shape)

    def _spaced(self, tensor: Tensor) -> Tensor:
        *leading, last = tensor.shape
        return tensor.new_empty(*leading, last + self._gap)[..., :last].copy_(tensor)


def bits(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def same_bytes(a: Tensor, b: Tensor) -> bool:
    return torch.equal(bits(a), bits(b))


def _by_device(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.cat([t for t in tensors if t.device == device]) for device in {t.device for t in tensors}]


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
    elif is_dataclass(value):
        yield from _tensors([getattr(value, field.name) for field in fields(value)])
