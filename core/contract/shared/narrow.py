"""Hopper's narrow matmul. Gate 5 compares it with the Triton kernels, which take the widest rounds."""

from collections.abc import Sequence
from dataclasses import dataclass

from lanewise.core.contract.cases import Case
from lanewise.core.contract.registry import Control, Kernel, Operation
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared.experts import ExpertMatmul
from lanewise.core.contract.shared.streamed import Streamed
from lanewise.core.contract.verdicts import Gate
from lanewise.core.weights.formats import F32, IQ2_XXS, MXFP4, Q4_K, Q8_0

_CHIP = "sm_90"


@dataclass(frozen=True, repr=False)
class NarrowExperts(ExpertMatmul):
    """The cases of `expert_matmul` reach this kernel too, in every format. These reach each way to cut it up."""

    def fitted(self, rig: Rig) -> Sequence[Case]:
        return [self] if rig.chip == _CHIP else []

    def ways(self, rig: Rig) -> Sequence[int]:
        return 257, 3, 1, 17, 8, 16, 192


@dataclass(frozen=True, repr=False)
class Narrow(Streamed):
    """A matrix that is small enough for the narrow matmul."""

    def ways(self, rig: Rig) -> Sequence[int]:
        return rig.row_counts[0], 3, 1, 8, 2


def _narrow_matmul(*faults: tuple[Gate, str, str, str]) -> Kernel:
    controls = tuple(Control(*fault, chip=_CHIP) for fault in faults)
    return Kernel("lanewise.core.kernels.gpu.hopper.narrow", "narrow_matmul", controls, cuda=True)


_EIGHT_BITS = "= __int_as_float(__float_as_int(sums[i]) & -65536) *"

NARROW_EXPERTS = Operation(
    "narrow_experts",
    edges=[
        NarrowExperts(Q8_0, 5, 2, 75, 2912),
        NarrowExperts(Q4_K, 40, 8, 1000, 1280),
        NarrowExperts(IQ2_XXS, 12, 6, 2008, 2304, paired=True),
        NarrowExperts(MXFP4, 9, 4, 4500, 352, paired=True),
    ],
    gpu=[
        _narrow_matmul(
            (Gate.MEMORY, "leaves out the last row", "row_of(sum) < work.rows", "row_of(sum) < work.rows - 1"),
            (Gate.BOUND, "reads the first expert only", "work.expert *", "0 *"),
            (Gate.SUMS, "keeps 8 bits of each sum", "= sums[i] *", _EIGHT_BITS),
            (Gate.ROWS, "takes two dots in another order", "dot = 0; dot < 2; dot++", "dot = 2; dot--;"),
        )
    ],
)

NARROW_MATMUL = Operation(
    "narrow_matmul",
    edges=[
        Narrow(Q8_0, 203, 1696),
        Narrow(Q8_0, 2200, 352),
        Narrow(IQ2_XXS, 520, 2304, above=((F32, 23), (Q4_K, 72))),
    ],
    gpu=[_narrow_matmul((Gate.BOUND, "leaves out a segment", "int segment = 1;", "int segment = 2;"))],
)
