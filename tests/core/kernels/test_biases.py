import pytest
import torch

from lanewise.core.weights.biases import with_bias
from lanewise.core.weights.blocks import decode
from lanewise.core.weights.formats import BF16, Q8_0
from lanewise.core.weights.synthetic import random_matrix
from tests.support.kernels import randn, relative_error, tolerance


@pytest.mark.interpreter
@pytest.mark.parametrize("rows", [1, 19])
def test_each_row_of_a_product_gains_the_bias_beside_any_residual(ops, rows):
    generator = torch.Generator().manual_seed(0)
    parts = [random_matrix(form, outputs, 256, generator) for form, outputs in [(Q8_0, 64), (BF16, 24)]]
    x, residual, bias = randn(rows, 256), randn(rows, 88, seed=1), randn(1, 88, seed=2)[0]
    weights = with_bias(ops.pack(*parts), bias.to(ops.device)).times(0.5)
    expected = 0.5 * (x.double() @ torch.cat([decode(part) for part in parts]).double().T + bias)
    operand = ops.operand(x.to(ops.device))
    assert relative_error(ops.matmul(operand, weights).cpu(), expected) < tolerance(ops)
    added = ops.matmul(operand, weights, residual.to(ops.device)).cpu()
    assert relative_error(added, expected + residual) < tolerance(ops)
