"""This family's own kernels, and the shapes that it serves: those of DeepSeek-V4-Flash and its DSpark."""

from lanewise.core.contract.registry import Contract, Control, Operation, kernel
from lanewise.core.contract.shared import Matmul, Route
from lanewise.core.contract.shared.copies import Take
from lanewise.core.contract.shared.draws import Draw
from lanewise.core.contract.shared.experts import Combine, ExpertMatmul
from lanewise.core.contract.shared.rows import ClampedSwiglu, Norm, Plain
from lanewise.core.contract.shared.tables import Embed
from lanewise.core.contract.verdicts import Gate
from lanewise.core.weights.formats import F16, IQ2_XXS, Q2_K, Q8_0
from lanewise.families.deepseek4.kernels.cases import Attend, Compress, Gather, Select, Spread, Turn
from lanewise.families.deepseek4.kernels.codecs import Codec

_CPU_ROWS, _CPU = (f"lanewise.families.deepseek4.kernels.cpu.{name}" for name in ("rowwise", "attention"))
_GPU_ROWS, _HEADS, _INDEXER, _GPU = (
    f"lanewise.families.deepseek4.kernels.gpu.{name}" for name in ("rowwise", "heads", "indexer", "attention")
)
_SMALL, _LARGE, _FP8, _FP4 = Codec(128), Codec(512), Codec(512, 448, bits=8), Codec(128, 128, bits=4)
_INDEXED = (Codec(64), Codec(64, 64, bits=4), Codec(256), _FP4)  # the indexer's heads have the file's size

GATHER = Operation(
    "gather",
    edges=[Gather(1100), Gather(37, normed=False)],
    cpu=[kernel(_CPU_ROWS, "gather", Control(Gate.BOUND, "leaves out delta", "copy))) + mixing.delta", "copy)))"))],
    gpu=[kernel(_GPU_ROWS, "_gather", Control(Gate.BOUND, "reads one lane", "lanes[copy][index]", "lanes[0][index]"))],
)

SPREAD = Operation(
    "spread",
    edges=[Spread(37, rounds=3)],
    cpu=[
        kernel(_CPU_ROWS, "spread", Control(Gate.BOUND, "transposes", "source * COPIES + to", "to * COPIES + source"))
    ],
    gpu=[
        kernel(
            _GPU_ROWS,
            "_spread",
            Control(Gate.BOUND, "skips a round", "range(ROUNDS - 1)", "range(ROUNDS - 2)"),
            Control(Gate.SUMS, "sums in float16", "0.0)), total)", "0.0)), total.to(tl.float16).to(tl.float32))"),
        )
    ],
)

TURN = Operation(
    "turn",
    edges=[Turn(3, _SMALL), Turn(1, Codec(256, 192, bits=8)), *(Turn(2, own, normed=False) for own in _INDEXED)],
    cpu=[kernel(_CPU, "turn", Control(Gate.BOUND, "has a wrong sign", "u * sin + v * cos", "v * cos - u * sin"))],
    gpu=[
        kernel(_HEADS, "_turn", Control(Gate.MEMORY, "skips a head", "WIDTH, head < HEADS", "WIDTH, head < HEADS - 1"))
    ],
)

COMPRESS = Operation(
    "compress",
    edges=[Compress(codec, ratio=3, overlap=2) for codec in (_SMALL, *_INDEXED)],
    cpu=[
        kernel(
            _CPU, "compress", Control(Gate.BOUND, "swaps halves", "position >= end - ratio", "position < end - ratio")
        )
    ],
    gpu=[
        kernel(
            _HEADS,
            "_compress",
            Control(Gate.BOUND, "turns by the last position", "frequencies, end - RATIO", "frequencies, end - 1"),
            Control(Gate.ROWS, "reads one place of its trail", "position % SPAN", "0 * position"),
        )
    ],
)

SELECT = Operation(
    "select",
    edges=[Select(codec, heads=3, ratio=1, count=3) for codec in (_SMALL, *_INDEXED)],
    dots=True,
    cpu=[kernel(_CPU, "select", Control(Gate.BOUND, "gives ties to the later", "score > scores[", "score >= scores["))],
    gpu=[
        kernel(
            _INDEXER, "_score", Control(Gate.BOUND, "has its ReLU backwards", "products < 0, 0.0", "products > 0, 0.0")
        ),
        kernel(_INDEXER, "_narrow", Control(Gate.BOUND, "passes over NaN", 'float("inf")', '-float("inf")')),
    ],
)

ATTEND = Operation(
    "attend_shared",
    edges=[Attend(_SMALL, heads=2, groups=1, window=4, ratio=2, count=2)],
    dots=True,
    cpu=[
        kernel(_CPU, "attend", Control(Gate.ROWS, "follows the first lineage", "layout.lineages[row] + depth", "depth"))
    ],
    gpu=[
        kernel(
            _GPU,
            "_attend",
            Control(Gate.BOUND, "sees too far back", "committed) - span, 0)", "committed) - span - 1, 0)"),
            Control(Gate.SUMS, "sums in float16", "column, total, head", "column, total.to(tl.float16), head"),
        ),
        kernel(_GPU, "_finish", Control(Gate.BOUND, "has no sink", "(heads, 1), 1.0", "(heads, 1), 0.0")),
    ],
)

CONTRACT = Contract(
    operations=[GATHER, SPREAD, TURN, COMPRESS, SELECT, ATTEND],
    served=[
        Embed(F16, 129_280, 4096),
        Take(4096),
        Norm(16_384),
        Matmul(F16, 24, 16_384),
        Gather(4096),
        Spread(4096, rounds=20),
        Matmul(Q8_0, 1536, 4096),  # the queries' rank, and the key
        Matmul(F16, 2624, 4096),  # both compressors, and the indexer's weights
        Norm(1024),
        Matmul(Q8_0, 32_768, 1024),
        Matmul(F16, 8192, 1024),
        Turn(64, _LARGE),
        *(Turn(1, codec) for codec in (_LARGE, _FP8)),
        *(Turn(64, codec, normed=False) for codec in (_SMALL, _FP4)),
        *(Compress(codec, ratio=4, overlap=2) for codec in (_LARGE, _FP8, _SMALL, _FP4)),
        *(Compress(codec, ratio=128) for codec in (_LARGE, _FP8)),
        *(Select(codec, heads=64, ratio=4, count=512) for codec in (_SMALL, _FP4)),
        *(
            Attend(codec, heads=64, groups=8, window=128, ratio=ratio, count=count, causal=causal)
            for codec in (_LARGE, _FP8)
            for ratio, count, causal in ((0, 0, True), (4, 512, True), (128, 0, True), (0, 0, False))
        ),
        Route(8, 8),
        ExpertMatmul(Q8_0, 8, 8, 1024, 4096, paired=True),  # the groups of heads
        Plain(8192),
        Matmul(Q8_0, 4096, 8192),
        Route(256, 6, "sqrt_softplus", biased=True),
        Route(256, 6, "sqrt_softplus", tabled=True),
        ExpertMatmul(IQ2_XXS, 256, 6, 4096, 4096),
        ClampedSwiglu(2048, 10.0),
        ExpertMatmul(Q2_K, 256, 6, 4096, 2048, paired=True),
        Combine(4096, 6),
        Take(16_384),
        Matmul(Q8_0, 129_280, 4096),
        Draw(129_280),
        Plain(12_288),  # DSpark's features
        Gather(4096, normed=False),
        Matmul(F16, 129_280, 256),
    ],
)
