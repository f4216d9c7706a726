"""A rank's part of a matrix gives the whole one's bits, in every format and through every gathering operation."""

from dataclasses import replace

import pytest
import torch

from lanewise.core.kernels.ops import Router
from lanewise.core.weights import formats
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.cuts import FFN_CUTS, Cut, Gather, Rank
from lanewise.core.weights.loading import EMBEDDING, Dialect, Weights
from lanewise.core.weights.stacks import DOWNS, GATES, UPS
from lanewise.core.weights.synthetic import Blueprint, synthesize
from tests.support.ranks import on_each_rank

DENSE = "ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"
ON_ANY_DEVICE = formats.BF16, formats.Q8_0, formats.Q4_K, formats.NVFP4  # the CPU has one way with rows for all
FORMS = [pytest.param(f, id=f.name, marks=() if f in ON_ANY_DEVICE else pytest.mark.gpu) for f in formats.FORMATS]


class Lopsided:
    """A checkpoint whose matrices have one row far larger than the rest, which only one rank sees."""

    def __init__(self, ops, form, shapes):
        tensors = {name: TensorInfo(form, shape) for name, shape in shapes.items()}
        self.shapes, self.checkpoint = shapes, synthesize("random", Blueprint("none", {}, tensors), ops.device)
        small = Blueprint("none", {}, tensors, deviations=dict.fromkeys(shapes, 2e-4))
        self._small = synthesize("small", small, ops.device)

    def weights(self, ops, cuts=FFN_CUTS):
        def shrink(name):
            def fix(stored):
                data = self._small.matrix(name, *self.shapes[name]).data
                return replace(stored, data=torch.cat([data[:-1], stored.data[-1:]]))

            return fix

        checkpoint = replace(self.checkpoint, rank=ops.exchange and ops.exchange.rank)
        dialect = Dialect(fixes={name: shrink(name) for name in self.shapes})
        return Weights.open(checkpoint, ops, self.shapes, dialect, cuts)


def assert_same_on_all(ranks, ops, work):
    whole = work(ops)
    assert all(result.isfinite().all() and result.any() for result in whole)
    for results in on_each_rank(ranks, ops, work):
        assert [torch.equal(*pair) for pair in zip(results, whole, strict=True)] == [True] * len(whole)


def rows_of(count, width, ops):
    x = torch.randn(count, width, generator=torch.Generator().manual_seed(count))
    x[:, 3] *= 1e3
    return x.to(ops.device)


def network(model, counts, gated="swiglu", *limit):
    def work(ops):
        weights, results = model.weights(ops), []
        gate_up, down = weights.matrix(*DENSE[:2]), weights.matrix(DENSE[2])
        for count in counts:
            x = rows_of(count, gate_up.columns, ops)
            hidden = getattr(ops, gated)(*ops.matmul(ops.operand(x), gate_up).chunk(2, 1), *limit)
            results += [ops.matmul(hidden, down), ops.matmul(hidden, down, x)]
        return results

    return work


def dense(ops, form, width, hidden):
    return Lopsided(ops, form, dict(zip(DENSE, [(hidden, width), (hidden, width), (width, hidden)], strict=True)))


@pytest.mark.parametrize(
    "form",
    FORMS,
)
def test_a_network_in_any_format(ops, form):
    """Its whole matrices are just too large for the CPU's second pass, and on a GPU have several segments."""
    sizes, counts = ((2048, 2560), [1, 9, 300]) if ops.has_card else ((768, 768), [3])
    assert_same_on_all(3, ops, network(dense(ops, form, *sizes), counts))


@pytest.mark.parametrize("gated", [("swiglu",), ("geglu",), ("clamped_swiglu", 7.0)], ids=lambda gated: gated[0])
@pytest.mark.parametrize(("ranks", "hidden"), [(2, 256), (3, 40), (4, 32)])
def test_a_gated_row_is_scaled_as_a_whole(ops, gated, ranks, hidden):
    assert_same_on_all(ranks, ops, network(dense(ops, formats.BF16, 64, hidden), [1, 3], *gated))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [2048, 5120, 10240])
def test_a_norm_that_is_made_as_the_rows_are_put_in_order_has_the_same_bits(ops, width):
    model, weight = dense(ops, formats.Q8_0, width, 1024), rows_of(1, width, ops)[0]

    def work(ops):
        down, x = model.weights(ops).matrix(DENSE[2]), rows_of(64, width, ops)
        hidden = x[:, :1024] if not ops.exchange else Cut().take(x[:, :1024], 1, ops.exchange.rank)

        def steps():
            out = ops.matmul(ops.operand(hidden), down, x)
            launches, normed = ops.chip.launches, ops.norm(out, weight, 1e-6)
            return [out, normed.values, normed.scales], ops.chip.launches - launches

        with ops.foreseeing(steps):
            results, launches = steps()
        assert not (launches and ops.exchange and ops.chip.ptx == 90)
        return results

    assert_same_on_all(3, ops, work)


@pytest.mark.parametrize("ranks", [2, 3])
def test_experts_are_each_cut_by_rows(ops, ranks):
    model = Lopsided(ops, formats.Q8_0, {GATES: (5, 96, 64), UPS: (5, 96, 64), DOWNS: (5, 64, 96)})

    def work(ops):
        weights, x = model.weights(ops), rows_of(4, 64, ops)
        routes = ops.route(x[:, 4:9], Router(2), torch.zeros(4, dtype=torch.int32, device=ops.device))
        gate, up = ops.expert_matmul(ops.operand(x), weights.experts(2, GATES, UPS), routes).chunk(2, 1)
        return [ops.combine(ops.expert_matmul(ops.swiglu(gate, up), weights.experts(2, DOWNS), routes), routes, x)]

    assert_same_on_all(ranks, ops, work)


@pytest.mark.parametrize(("ranks", "vocab"), [(2, 96), (3, 101), (4, 32)])
def test_a_tied_table_is_cut_by_tokens(ops, ranks, vocab):
    model = Lopsided(ops, formats.F16, {EMBEDDING: (vocab, 64)})

    def work(ops):
        table, _ = model.weights(ops).embedding_and_output()
        x = ops.embed(table, torch.arange(vocab, dtype=torch.int32, device=ops.device))
        return [x, ops.matmul(ops.operand(x[-2:]), table)]

    assert_same_on_all(ranks, ops, work)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("cut", [Cut(5), Cut(2, runs=3), Cut(1), Cut()])
def test_every_row_is_dealt_once_and_no_rank_is_left_without(cut, ranks):
    edges = cut.edges(240, ranks)
    assert (edges[0], edges[-1] * cut.runs, sorted(edges)) == (0, 240, edges)
    for number in range(ranks):
        held = cut.held(240, Rank(number, ranks))
        assert held.start == edges[number] < held.stop <= edges[-1]
        assert held.stop == edges[number + 1] or edges[number] == edges[number + 1]


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_padding_keeps_a_stack_aligned_as_the_whole_one_is(ops, ranks):
    model = Lopsided(ops, formats.F16, {"gates": (40, 64), "heads": (320, 64), "out": (64, 320)})
    cuts = {"gates": Cut(5, padded=True), "heads": Cut(5), "out": Gather(Cut(5))}
    sizes = on_each_rank(ranks, ops, lambda ops: model.weights(ops, cuts).matrix("gates", "heads").sizes)
    assert {(gates % 16, heads % 16) for gates, heads in sizes} == {(8, 0)}
