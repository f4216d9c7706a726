"""This family's own kernels, and the shapes that it serves: those of Ripple-65B and its DFlash2."""

from lanewise.core.contract.registry import Contract, Control, Operation, kernel
from lanewise.core.contract.shared import Attend, Matmul, SigmoidGate, dflash2
from lanewise.core.contract.shared.copies import Take
from lanewise.core.contract.shared.draws import Draw
from lanewise.core.contract.shared.rows import ClampedSwiglu
from lanewise.core.contract.shared.tables import Embed
from lanewise.core.contract.verdicts import Gate
from lanewise.core.weights.formats import BF16, NVFP4_MODELOPT
from lanewise.families.ricursive.kernels.cases import AddAndCarry, AddAndNorm, NormAndMix
from lanewise.families.ricursive.shapes import DFLASH2_65B

_CPU, _GPU = "lanewise.families.ricursive.kernels.cpu", "lanewise.families.ricursive.kernels.gpu"

NORM_AND_MIX = Operation(
    "norm_and_mix",
    edges=[NormAndMix(1120), NormAndMix(37)],
    cpu=[kernel(_CPU, "_norm_and_mix", Control(Gate.BOUND, "mixes before the norm", "read(normed[", "read(h["))],
    gpu=[kernel(_GPU, "_norm_and_mix", Control(Gate.BOUND, "has one share", "load(shares + 1)", "load(shares)"))],
)

ADD_AND_NORM = Operation(
    "add_and_norm",
    edges=[AddAndNorm(1120), AddAndNorm(37)],
    cpu=[kernel(_CPU, "_add_and_norm", Control(Gate.BOUND, "has one weight", "[row], next_weight", "[row], weight"))],
    gpu=[kernel(_GPU, "_add_and_norm", Control(Gate.BOUND, "has one weight", "d, next_weights", "d, weights"))],
)

ADD_AND_CARRY = Operation(
    "add_and_carry",
    edges=[AddAndCarry(1120), AddAndCarry(37)],
    cpu=[kernel(_CPU, "_add_and_carry", Control(Gate.MEMORY, "drops a column", "width, width)", "width, width - 1)"))],
    gpu=[kernel(_GPU, "_add_and_carry", Control(Gate.BOUND, "carries the sum", "WIDTH, carried", "WIDTH, summed"))],
)

_FFN = [(81_920, 5120), (5120, 40_960)]

CONTRACT = Contract(
    operations=[NORM_AND_MIX, ADD_AND_NORM, ADD_AND_CARRY],
    served=[
        Embed(BF16, 100_352, 5120),
        NormAndMix(5120),
        Matmul(BF16, 21_504, 5120),  # queries, keys and gates
        Matmul(BF16, 1024, 5120),
        Attend(80, 8, 128, normed=True),
        Attend(80, 8, 128, normed=True, window=1024),
        SigmoidGate(80, 128),
        Matmul(BF16, 5120, 10_240),
        AddAndNorm(5120),
        *(Matmul(form, *shape) for form in (BF16, NVFP4_MODELOPT) for shape in _FFN),
        Matmul(NVFP4_MODELOPT, 40_960, 5120),  # gates or ups alone, where their global scales differ
        ClampedSwiglu(40_960, 20.0),
        AddAndCarry(5120),
        Take(2 * 5120),
        Matmul(BF16, 100_352, 5120),
        Draw(100_352),
        *dflash2(DFLASH2_65B, window=4096, formats=[BF16]),
    ],
)
