"""What the contract leaves out of a mixture: padding, projections of several formats, and a recorded round."""

import pytest
import torch

from lanewise.core.kernels import reference
from lanewise.core.kernels.ops import Router
from lanewise.core.weights.blocks import decode
from lanewise.core.weights.formats import F16, Q8_0
from lanewise.core.weights.synthetic import random_matrix

pytestmark = [pytest.mark.interpreter, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # padding holds anything

COUNT, WIDTH, HIDDEN = 6, 64, 32
ROUTER = Router(2, "sigmoid", scale=2.5)


@pytest.fixture(scope="module")
def stored():
    generator = torch.Generator().manual_seed(0)
    shapes = (Q8_0, HIDDEN, WIDTH), (F16, HIDDEN, WIDTH), (Q8_0, WIDTH, HIDDEN)
    return [random_matrix(form, COUNT * rows, columns, generator) for form, rows, columns in shapes]


@pytest.fixture(scope="module")
def mixture(ops, stored):
    gate_up, down = ops.pack_experts(COUNT, 2, *stored[:2]), ops.pack_experts(COUNT, 2, stored[2])

    def run(x, logits, slots):
        routes = ops.route(logits, ROUTER, slots)
        gate, up = ops.expert_matmul(ops.operand(x), gate_up, routes).chunk(2, 1)
        return routes.experts, ops.combine(ops.expert_matmul(ops.swiglu(gate, up), down, routes), routes, x)

    return run


def inputs(ops, seed, slots):
    generator = torch.Generator().manual_seed(seed)
    x, logits = (torch.randn(len(slots), size, generator=generator).to(ops.device) for size in (WIDTH, COUNT))
    return x, logits, torch.tensor(slots, dtype=torch.int32, device=ops.device)


def test_a_mixture_is_the_weighted_sum_of_its_experts_and_padding_has_none(ops, stored, mixture):
    x, logits, slots = inputs(ops, 0, [0, 0, 3, -1, -1])
    experts, out = (result.cpu() for result in mixture(x, logits, slots))
    chosen, weights = reference.route(logits[:3].cpu(), ROUTER)
    gate, up, down = (torch.unflatten(decode(matrix).double(), 0, (COUNT, -1))[chosen] for matrix in stored)
    rows = x[:3, None, :, None].cpu().double()
    expected = ((down @ reference.swiglu(gate @ rows, up @ rows))[..., 0] * weights[..., None]).sum(1) + x[:3].cpu()
    torch.testing.assert_close(out[:3].double(), expected, rtol=0, atol=1e-4 if ops.kind == "cpu" else 1e-2)
    assert experts.tolist() == [*chosen.tolist(), [-1, -1], [-1, -1]]
    assert torch.equal(out[3:], x[3:].cpu())


def test_a_recording_routes_anew_at_each_replay(ops, mixture):
    staged = inputs(ops, 0, [-1] * 4)
    result, replay = ops.record(lambda: mixture(*staged))
    for seed, slots in enumerate([[0, 1, 2, 3], [0, -1, -1, -1]]):
        for old, new in zip(staged, inputs(ops, seed, slots), strict=True):
            old.copy_(new)
        replay()
        replayed = [part.clone() for part in result]
        assert all(map(torch.equal, replayed, mixture(*staged)))
