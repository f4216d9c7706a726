"""Turns bit fields into float16, two values to an instruction. Each piece of PTX has a portable twin."""

import triton
import triton.language as tl
from triton.language import constexpr

from lanewise.core.kernels.gpu.launch import Value, jit

BIAS = constexpr(1024)  # the float16 whose last bit is worth 1, so that its low bits add an integer to it
BIAS_BITS = constexpr(0x6400)


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _field_ptx(shift: int, mask: int, onto: int) -> str:
    move = f"shr.b32 t, $1, {shift}" if shift >= 0 else f"shl.b32 t, $1, {-shift}"
    return f"{{ .reg .b32 t; {move}; lop3.b32 $0, t, {mask * 0x10001}, {onto * 0x10001}, 0xea; }}"


@jit
def field(words: Value, SHIFT: constexpr, MASK: constexpr, ONTO: constexpr, PTX: constexpr) -> Value:
    """words >> SHIFT & MASK | ONTO, in int16. A negative shift goes left."""
    if PTX:
        return tl.inline_asm_elementwise(_field_ptx(SHIFT, MASK, ONTO), "=r,r", [words], tl.int16, True, 2)
    else:
        return (words.to(tl.int32) << 8 >> SHIFT + 8 & MASK | ONTO).to(tl.int16)


@jit
def either(a: Value, b: Value, PTX: constexpr) -> Value:
    if PTX:
        return tl.inline_asm_elementwise("or.b32 $0, $1, $2;", "=r,r,r", [a, b], tl.int16, True, 2)
    else:
        return a | b


@jit
def fma(a: Value, b: Value, c: Value, PTX: constexpr) -> Value:
    if PTX:
        return tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.float16, True, 2)
    else:
        return tl.fma(a, b, c)


@jit
def beside(left: Value, right: Value) -> Value:
    """Two [rows, n] blocks as one [rows, 2n]. For the left operand of a dot, this moves no data."""
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@jit
def fields(
    words: Value,
    BITS: constexpr,
    AT: constexpr,
    ONTO: constexpr,
    PTX: constexpr,
    LOW: constexpr = 0,
    SPAN: constexpr = 16,
) -> Value:
    """The lowest field of every word, then the next of every word, and so on, each moved to bit AT."""
    if SPAN == BITS:
        return field(words, LOW - AT, (1 << BITS) - 1 << AT, ONTO, PTX)
    else:
        lower = fields(words, BITS, AT, ONTO, PTX, LOW, SPAN // 2)
        return beside(lower, fields(words, BITS, AT, ONTO, PTX, LOW + SPAN // 2, SPAN // 2))


@jit
def integers(biased: Value, ZERO: constexpr, PTX: constexpr) -> Value:
    """Fields that were put onto BIAS_BITS, less ZERO, exactly."""
    one, offset = tl.full((1, 1), 1, tl.float16), tl.full((1, 1), -BIAS - ZERO, tl.float16)
    return fma(biased.to(tl.float16, bitcast=True), one, offset, PTX)


@jit
def across(groups: Value, WIDTH: constexpr) -> Value:
    """Each group's value [rows, groups] at all of its columns: [rows, WIDTH]."""
    rows: constexpr = groups.shape[0]
    count: constexpr = groups.shape[1]
    return groups[:, :, None].broadcast_to(rows, count, WIDTH // count).reshape(rows, WIDTH)
