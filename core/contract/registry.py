"""How kernels are registered, and how a family says which shapes it serves."""

from collections.abc import Sequence
from dataclasses import dataclass

from lanewise.core.contract.cases import Case
from lanewise.core.contract.verdicts import Gate


@dataclass(frozen=True)
class Control:
    """A fault that `gate` must catch: the kernel's module, built again with `new` for the one `old` in its source.

    It must end, and stay within a kilobyte of its own tensors.
    """

    gate: Gate
    fault: str
    old: str
    new: str
    launcher: str | None = None  # the function of that module to swap, where the fault lies in how it launches
    chip: str | None = None  # the only one that it is a fault on


@dataclass(frozen=True)
class Kernel:
    """An entry point, or on the CPU the function that makes one. It is named, so that no back end is imported."""

    module: str
    name: str
    controls: tuple[Control, ...]
    cuda: bool = False  # it is CUDA C++, and a control without a launcher alters that source

    def __post_init__(self) -> None:
        if not self.controls:
            raise ValueError(f"the kernel {self.name} has no control")


def kernel(module: str, name: str, *controls: Control) -> Kernel:
    return Kernel(module, name, controls)


@dataclass(frozen=True, eq=False)
class Operation:
    """Kernels that are judged together, by cases of one class."""

    name: str
    edges: Sequence[Case]  # small shapes that end inside a tile; controls are tried on the first
    cpu: Sequence[Kernel] = ()
    gpu: Sequence[Kernel] = ()
    dots: bool = False  # whether it calls `tl.dot`, whose bits follow the tile in the interpreter

    def kernels(self, kind: str) -> Sequence[Kernel]:
        return self.cpu if kind == "cpu" else self.gpu


@dataclass(frozen=True, eq=False)
class Contract:
    """A family's `contract` module exposes one as `CONTRACT`."""

    served: Sequence[Case] = ()  # the shapes of its published models
    operations: Sequence[Operation] = ()  # its own, beside the shared ones

    def served_by(self, operation: Operation) -> list[Case]:
        return [case for case in dict.fromkeys(self.served) if type(case) is type(operation.edges[0])]
