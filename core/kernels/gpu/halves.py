"""Turns bit fields into float16, two values to an instruction. Each piece of PTX has a portable twin.

A field becomes a number by being put into the mantissa of a power of two, which is then subtracted.

Between a load and its dot there may be only elementwise operations, views and plain constants. Triton then decodes in
the dot's own register layout; anything else sends the weights through shared memory again.
"""

import triton
import triton.language as tl
from triton.language import constexpr

from lanewise.core.kernels.gpu.launch import Value, jit


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _shift_ptx(bits: int) -> str:
    return f"shr.b32 $0, $1, {bits};" if bits >= 0 else f"shl.b32 $0, $1, {-bits};"


@jit
def shifted(words: Value, BITS: constexpr, PTX: constexpr) -> Value:
    """words >> BITS in int16, or left if negative. The bits that come in are rubbish."""
    if BITS == 0:
        return words
    elif PTX:
        return tl.inline_asm_elementwise(_shift_ptx(BITS), "=r,r", [words], tl.int16, True, 2)
    else:
        return (words.to(tl.int32) << 16 >> BITS + 16).to(tl.int16)


@jit
def onto(words: Value, MASK: constexpr, base: Value, PTX: constexpr) -> Value:
    """words & MASK | base, in int16."""
    mask = tl.full((1, 1), MASK, tl.int16)
    if PTX:
        select: constexpr = "lop3.b32 $0, $1, $2, $3, 0xea;"
        return tl.inline_asm_elementwise(select, "=r,r,r,r", [words, mask, base], tl.int16, True, 2)
    else:
        return words & mask | base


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
def across(groups: Value, WIDTH: constexpr) -> Value:
    """Each group's value [rows, groups] at all of its columns: [rows, WIDTH]."""
    rows: constexpr = groups.shape[0]
    count: constexpr = groups.shape[1]
    return groups[:, :, None].broadcast_to(rows, count, WIDTH // count).reshape(rows, WIDTH)


@jit
def spread(words: Value, BITS: constexpr, FIRST: constexpr, SPAN: constexpr, AT: constexpr, PTX: constexpr) -> Value:
    """The fields in SPAN bits from bit FIRST, side by side: every word's first, then every word's second, and so on.

    Each is moved to bit AT, but not masked.
    """
    if SPAN == BITS:
        return shifted(words, FIRST - AT, PTX)
    else:
        lower = spread(words, BITS, FIRST, SPAN // 2, AT, PTX)
        return beside(lower, spread(words, BITS, FIRST + SPAN // 2, SPAN // 2, AT, PTX))


@jit
def integers(
    low: Value, BITS: constexpr, AT: constexpr, ZERO: constexpr, PTX: constexpr,
    high: Value = None, HIGH_BITS: constexpr = 0,
) -> Value:  # fmt: skip
    """The BITS bits of `low` from bit AT, under the HIGH_BITS bits of `high` that follow, less ZERO, exactly.

    Without a ZERO they are left as a subnormal number, which saves an instruction: times 2 ** (AT - 24).
    """
    biased = onto(low, (1 << BITS) - 1 << AT, tl.full((1, 1), 0 if ZERO is None else 25 - AT << 10, tl.int16), PTX)
    if HIGH_BITS:
        biased = onto(high, (1 << HIGH_BITS) - 1 << AT + BITS, biased, PTX)
    values = biased.to(tl.float16, bitcast=True)
    if ZERO is not None:
        values = fma(values, tl.full((1, 1), 1, tl.float16), tl.full((1, 1), -(1024 >> AT) - ZERO, tl.float16), PTX)
    return values


@jit
def octets(words: Value, ZERO: constexpr, PTX: constexpr) -> Value:
    """Every low byte, then every high byte, less ZERO."""
    return integers(spread(words, 8, 0, 16, 0, PTX), 8, 0, ZERO, PTX)


@jit
def codes(
    low: Value, BITS: constexpr, ZERO: constexpr, PTX: constexpr, high: Value = None, HIGH_BITS: constexpr = 0
) -> Value:
    """All fields of `low` side by side, each under its field of `high`, less ZERO.

    The second nibble of a byte is read where it stands, which spares half of the shifts.
    """
    quarters: Value = ()
    for nibble in tl.static_range(4):
        own = spread(low, BITS, 4 * nibble, 4, nibble % 2 * 4, PTX)
        above = spread(high, HIGH_BITS, 4 * nibble, 4, nibble % 2 * 4 + BITS, PTX) if HIGH_BITS else own
        quarters += (integers(own, BITS, nibble % 2 * 4, ZERO, PTX, above, HIGH_BITS),)
    return beside(beside(quarters[0], quarters[1]), beside(quarters[2], quarters[3]))
