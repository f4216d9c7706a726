"""The registrations of the kernels that families share, and the shapes that a plain decoder serves them at."""

from collections.abc import Sequence

from lanewise.core.contract.cases import Case
from lanewise.core.contract.shared.attention import ATTEND, Attend
from lanewise.core.contract.shared.blocks import ATTEND_BLOCK, REMEMBER, AttendBlock, Remember
from lanewise.core.contract.shared.convolution import CONVOLVE, Convolve
from lanewise.core.contract.shared.copies import MOVE, TAKE, Take
from lanewise.core.contract.shared.draws import DRAW, Draw
from lanewise.core.contract.shared.experts import (
    BIASED_COMBINE,
    COMBINE,
    EXPERT_MATMUL,
    ROUTE,
    Combine,
    ExpertMatmul,
    Route,
)
from lanewise.core.contract.shared.gathers import GATHERED, UNROUNDED
from lanewise.core.contract.shared.likeliest import LIKELIEST, Likeliest
from lanewise.core.contract.shared.matmul import FLOAT_MATMUL, MATMUL, Matmul
from lanewise.core.contract.shared.narrow import NARROW_EXPERTS, NARROW_MATMUL
from lanewise.core.contract.shared.packed import ATTEND_PACKED, AttendPacked
from lanewise.core.contract.shared.residuals import ADD, ADD_NORM, DEFLECT, SOFT_CAP
from lanewise.core.contract.shared.rows import (
    CLAMPED_SWIGLU,
    GEGLU,
    NORM,
    OPERAND,
    SIGMOID_GATE,
    SWIGLU,
    Geglu,
    Norm,
    Plain,
    SigmoidGate,
    Swiglu,
)
from lanewise.core.contract.shared.streamed import NORMED_MATMUL, STREAMED_MATMUL
from lanewise.core.contract.shared.tables import DEQUANTISE, EMBED, FLOAT_EMBED, Embed
from lanewise.core.contract.shared.trees import GROW, LAY_OUT, Grow, LayOut
from lanewise.core.contract.shared.variants import ATTEND_VARIANT, AttendVariant
from lanewise.core.drafters.dflash.sizes import Sizes
from lanewise.core.drafters.dflash2 import Sizes as Sizes2
from lanewise.core.weights.formats import F32, Format

__all__ = [
    "SHARED",
    "Attend",
    "AttendPacked",
    "AttendVariant",
    "Geglu",
    "Matmul",
    "Route",
    "SigmoidGate",
    "decoder",
    "dflash",
    "dflash2",
    "mixture",
]

SHARED = (
    *(MATMUL, EMBED, DEQUANTISE, OPERAND, NORM, SWIGLU, CLAMPED_SWIGLU, SIGMOID_GATE, ROUTE, EXPERT_MATMUL, COMBINE),
    *(ATTEND, ATTEND_PACKED, ATTEND_BLOCK, REMEMBER, CONVOLVE, DRAW, TAKE, MOVE, STREAMED_MATMUL, NORMED_MATMUL),
    *(FLOAT_MATMUL, FLOAT_EMBED, GEGLU, ADD, ADD_NORM, DEFLECT, SOFT_CAP, BIASED_COMBINE, ATTEND_VARIANT),
    *(NARROW_EXPERTS, NARROW_MATMUL, LIKELIEST, UNROUNDED, GATHERED, GROW, LAY_OUT),
)


def decoder(*, vocab: int, width: int, ffn_width: int, attention: Attend, formats: Sequence[Format]) -> list[Case]:
    """What pre-norm blocks of attention and a SwiGLU network launch, with their embedding, head and sampler."""
    mixed, keys = attention.heads * attention.size, attention.kv_heads * attention.size
    shapes = [(mixed + 2 * keys, width), (width, mixed), (2 * ffn_width, width), (width, ffn_width), (vocab, width)]
    return [
        *(Matmul(form, *shape) for form in formats for shape in shapes),
        *(Embed(form, vocab, width) for form in formats),
        Plain(mixed),
        Norm(width),
        Swiglu(ffn_width),
        attention,
        Take(width),
        Draw(vocab),
        Likeliest(vocab),
    ]


def mixture(route: Route, *, width: int, ffn_width: int, formats: Sequence[Format], gated: bool = False) -> list[Case]:
    """What a block's router and routed experts launch."""
    count, used = route.count, route.used
    return [
        Matmul(F32, count + gated, width),
        route,
        *(ExpertMatmul(form, count, used, 2 * ffn_width, width) for form in formats),
        Swiglu(ffn_width),
        *(ExpertMatmul(form, count, used, width, ffn_width, paired=True) for form in formats),
        Combine(width, used, gated),
    ]


def dflash(sizes: Sizes, *, window: int, formats: Sequence[Format]) -> list[Case]:
    """What a DFlash launches, but for the embedding and head that it borrows. A sliding layer may be causal or not."""
    width, heads = sizes.width, (sizes.heads, sizes.kv_heads, sizes.head_size)
    mixed, tapped = sizes.heads * sizes.head_size, sizes.taps * width
    context = [(width, tapped), (sizes.layers * sizes.cache_width, width)]
    layer = [(mixed + sizes.cache_width, width), (width, mixed), (2 * sizes.ffn_width, width), (width, sizes.ffn_width)]
    return [
        *(Matmul(form, *shape) for form in formats for shape in (*context, *layer)),
        Plain(tapped),
        Plain(mixed),
        Norm(width),
        Swiglu(sizes.ffn_width),
        Remember(*heads, normed=True),
        AttendBlock(*heads, normed=True),
        AttendBlock(*heads, normed=True, window=window),
        Attend(*heads, normed=True, window=window),
        Grow(15),
        LayOut(32, 128),
    ]


def dflash2(sizes: Sizes2, *, window: int, formats: Sequence[Format]) -> list[Case]:
    """The same for a DFlash2."""
    width, changes = sizes.stack.width, 2 * sizes.lags * sizes.groups
    return [
        *dflash(sizes.stack, window=window, formats=formats),
        *(Matmul(form, rows, width) for form in formats for rows in (changes, sizes.rank)),
        Plain(width),
        Convolve(width, sizes.lags, width // sizes.groups, block=16),
    ]
