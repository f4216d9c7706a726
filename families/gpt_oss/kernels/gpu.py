"""This family's kernel on a GPU. A program reads one pair, under a launch setting that follows the width alone."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu import GpuOps
from lanewise.core.kernels.gpu.clamps import at_most
from lanewise.core.kernels.gpu.launch import Pointer, Value, await_inputs, kernel
from lanewise.core.kernels.gpu.rows import load_chunks, sigmoid, store_operand
from lanewise.core.kernels.ops import Operand
from lanewise.families.gpt_oss.kernels import Glu


def biased_glu(ops: GpuOps, gate_up: Tensor, biases: Tensor, experts: Tensor, glu: Glu) -> Operand:
    gates = gate_up[:, : gate_up.shape[1] // 2]
    return ops.gated(_biased_glu, gates, biases, experts, glu.alpha, glu.limit)


@kernel()
def _biased_glu(
    values: Pointer, scales: Pointer, x: Pointer, stride: Value, biases: Pointer, experts: Pointer, alpha: Value,
    limit: Value, WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    pair = tl.program_id(0)
    row, bias = x + pair * stride, biases + tl.maximum(tl.load(experts + pair), 0) * 2 * WIDTH
    gates, gate_biases = load_chunks(row, WIDTH, CHUNK), load_chunks(bias, WIDTH, CHUNK)
    ups, up_biases = load_chunks(row + WIDTH, WIDTH, CHUNK), load_chunks(bias + WIDTH, WIDTH, CHUNK)
    products: Value = ()
    for index in tl.static_range(len(gates)):
        gate = at_most(gates[index] + gate_biases[index], limit)
        up = -at_most(-at_most(ups[index] + up_biases[index], limit), limit)
        products += (gate * sigmoid(gate * alpha) * (up + 1),)
    store_operand(values, scales, products, WIDTH, CHUNK)
