"""This family's own kernels, and the shapes that it serves: those of XS and its DFlash, and S's heads and router."""

from lanewise.core.contract.registry import Contract, Control, Operation, kernel
from lanewise.core.contract.shared import Attend, Matmul, Route, decoder, mixture
from lanewise.core.contract.shared.blocks import Remember
from lanewise.core.contract.shared.experts import Combine
from lanewise.core.contract.shared.rows import Plain
from lanewise.core.contract.verdicts import Gate
from lanewise.core.weights.formats import BF16, Q4_K, Q6_K
from lanewise.families.laguna.kernels.cases import GroupNorm, SoftplusGate

_CPU, _GPU = "lanewise.families.laguna.kernels.cpu", "lanewise.families.laguna.kernels.gpu"

SOFTPLUS_GATE = Operation(
    "softplus_gate",
    edges=[SoftplusGate(23, 48), SoftplusGate(1100, 1)],
    cpu=[kernel(_CPU, "_softplus_gate", Control(Gate.BOUND, "uses ReLU", " + math.log1p(", " + 0 * math.log1p("))],
    gpu=[kernel(_GPU, "_softplus_gate", Control(Gate.BOUND, "has one gate for all", "column // SIZE", "0 * column"))],
)

GROUP_NORM = Operation(
    "group_norm",
    edges=[GroupNorm(3, 100), GroupNorm(1, 37)],
    cpu=[kernel(_CPU, "_group_norm", Control(Gate.BOUND, "has one weight for all", "weight[group]", "weight[0]"))],
    gpu=[
        kernel(
            _GPU,
            "_group_norm",
            Control(Gate.BOUND, "has one weight for all", "weight + column", "weight + column % SIZE"),
            Control(Gate.SUMS, "squares in float16", "(group * group)", "((group * group).to(tl.float16))"),
        )
    ],
)

_XS = [
    *decoder(vocab=100_352, width=2048, ffn_width=8192, attention=Attend(48, 8, 128, 64, True), formats=[Q4_K]),
    *mixture(Route(256, 8, "sigmoid", biased=True), width=2048, ffn_width=512, formats=[Q4_K, Q6_K]),
    Attend(64, 8, 128, normed=True, window=512),
    SoftplusGate(48, 128),
    SoftplusGate(64, 128),
    Matmul(Q4_K, 8240, 2048),  # queries, gates, keys and values of a full layer
    Matmul(Q4_K, 10_304, 2048),  # and of a sliding one
    Matmul(Q4_K, 1024, 2048),  # the shared expert
    Matmul(Q4_K, 2048, 512),
    Matmul(Q6_K, 2048, 512),
    Matmul(Q6_K, 100_352, 2048),
]
_XS_DFLASH = [
    GroupNorm(5, 2048),
    GroupNorm(1, 2048),
    Plain(10_240),
    Remember(64, 8, 128, normed=True),
    *(Matmul(BF16, *shape) for shape in [(2048, 10_240), (2048, 2048), (10_304, 2048), (2048, 8192), (16_384, 2048)]),
]
_S = [
    Attend(72, 8, 128, normed=True, window=512),
    SoftplusGate(72, 128),
    Route(256, 10, "sigmoid", biased=True),
    Combine(3072, 10),
    GroupNorm(6, 3072),
]

CONTRACT = Contract(operations=[SOFTPLUS_GATE, GROUP_NORM], served=[*_XS, *_XS_DFLASH, *_S])
