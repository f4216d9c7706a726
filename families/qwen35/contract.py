"""This family's own kernels, and the shapes that it serves: the 27B and 35B-A3B with their DFlashes, and the 0.8B."""

from lanewise.core.contract.registry import Contract, Control, Kernel, Operation, kernel
from lanewise.core.contract.shared import (
    Attend,
    AttendPacked,
    Matmul,
    Route,
    SigmoidGate,
    decoder,
    dflash,
    dflash2,
    mixture,
)
from lanewise.core.contract.shared.vision import ATTEND_PLACED, TOWER_OPERATIONS, AttendPlaced, Gelu, tower
from lanewise.core.contract.verdicts import Gate
from lanewise.core.weights.formats import BF16, Q4_K, Q6_K
from lanewise.families.qwen35.kernels.cases import DeltaNet, GatedNorm, HopperDeltaNet
from lanewise.families.qwen35.shapes import DFLASH2_27B, DFLASH_35B, TOWER_08B, TOWER_27B

_CPU, _GPU = "lanewise.families.qwen35.kernels.cpu", "lanewise.families.qwen35.kernels.gpu"
_CUDA = "lanewise.families.qwen35.kernels.recurrence"
_BEHIND = "layout.window_behind[window]"

DELTA_NET = Operation(
    "delta_net",
    edges=[DeltaNet(2, 6, 16)],
    cpu=[
        kernel(_CPU, "_delta_steps", Control(Gate.BOUND, "forgets position 0", "back <= position", "back < position")),
        kernel(_CPU, "_delta_recur", Control(Gate.ROWS, "replays one draft only", _BEHIND, f"min({_BEHIND}, 1)")),
    ],
    gpu=[
        kernel(_GPU, "_delta_steps", Control(Gate.BOUND, "forgets position 0", "position >= back", "position > back")),
        kernel(
            _GPU,
            "_delta_recur",
            Control(Gate.SUMS, "keeps its state in float16", "state[block] * ", "state[block].to(tl.float16) * "),
            Control(Gate.ROWS, "replays one draft only", "committed - behind", "committed - tl.minimum(behind, 1)"),
        ),
    ],
)

_CHUNK_FAULTS = (
    (Gate.NON_FINITE, "masks by a product", "read : sums.reads[at]", "read : sums.reads[at] + 0 * read"),
    (Gate.MEMORY, "leaves out a run's last row", "depth + i < route.end)\n", "depth + i < route.end - 1)\n"),
    (Gate.BOUND, "forgets to decay its state", "old, sums.decay", "old, 1.f"),
    (Gate.SUMS, "reads 11 bits of its state", "float_dot(second, left.rest, right.leading);", ""),
    (Gate.ROWS, "replays one draft only", "-__ldg(job.window_behind", "-!!__ldg(job.window_behind"),
)

HOPPER_DELTA_NET = Operation(
    "hopper_delta",
    edges=[HopperDeltaNet(1, 3), HopperDeltaNet(11, 55)],  # the second has programs for one window at a time
    gpu=[Kernel(_CUDA, "delta_recur", tuple(Control(*fault, chip="sm_90") for fault in _CHUNK_FAULTS), cuda=True)],
)

GATED_NORM = Operation(
    "gated_norm",
    edges=[GatedNorm(9, 128), GatedNorm(3, 16)],
    cpu=[kernel(_CPU, "_gated_norm", Control(Gate.BOUND, "leaves out eps", "weight, eps, span", "weight, 0.0, span"))],
    gpu=[kernel(_GPU, "_gated_norm", Control(Gate.BOUND, "leaves out eps", "SIZE + eps", "SIZE"))],
)

CONTRACT = Contract(
    operations=[DELTA_NET, HOPPER_DELTA_NET, GATED_NORM, *TOWER_OPERATIONS, ATTEND_PLACED],
    served=[
        *decoder(vocab=248_320, width=5120, ffn_width=17_408, attention=Attend(24, 4, 256, 64, True), formats=[Q4_K]),
        Matmul(Q4_K, 14_336, 5120),  # gated queries, keys and values
        Matmul(Q4_K, 16_480, 5120),  # a DeltaNet block's inputs
        Matmul(Q6_K, 10_240, 5120),
        Matmul(Q6_K, 5120, 17_408),
        Matmul(Q6_K, 248_320, 5120),
        DeltaNet(16, 48, 128),
        GatedNorm(48, 128),
        SigmoidGate(24, 256),
        AttendPacked(24, 4, 256, keys="q4_0", values="tq3_0"),
        *tower(TOWER_27B, patches=1200, turned=True, out_width=5120),
        *tower(TOWER_08B, patches=1200, turned=True, out_width=1024),
        Gelu(4608, exact=True),
        AttendPlaced(24, 4, 256, 64, True),
        *dflash2(DFLASH2_27B, window=2048, formats=[BF16]),
        *decoder(vocab=248_320, width=2048, ffn_width=512, attention=Attend(16, 2, 256, 64, True), formats=[Q4_K]),
        *mixture(Route(256, 8), width=2048, ffn_width=512, formats=[Q4_K, Q6_K], gated=True),
        Matmul(Q4_K, 9216, 2048),
        Matmul(Q4_K, 12_352, 2048),
        Matmul(Q6_K, 8192, 2048),
        Matmul(Q6_K, 2048, 512),
        Matmul(Q6_K, 248_320, 2048),
        DeltaNet(16, 32, 128),
        GatedNorm(32, 128),
        SigmoidGate(16, 256),
        *dflash(DFLASH_35B, window=2048, formats=[BF16]),
        *decoder(vocab=248_320, width=1024, ffn_width=3584, attention=Attend(8, 2, 256, 64, True), formats=[BF16]),
        Matmul(BF16, 5120, 1024),
        Matmul(BF16, 8224, 1024),
        DeltaNet(16, 16, 128),
        GatedNorm(16, 128),
        SigmoidGate(8, 256),
    ],
)
