"""Mixtures of experts: the choice, the products in every format, and their weighted sum."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import CALL, FLUSHED, Expected
from lanewise.core.contract.cases import Case, Inputs, Rowwise
from lanewise.core.contract.registry import Control, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared.matmul import CPU_PRODUCTS, expected_product, integer_matrix
from lanewise.core.contract.shared.weights import Weights, formats_on, random_weights, weights_of
from lanewise.core.contract.values import Diet, Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels import reference
from lanewise.core.kernels.ops import Ops, Router, Routes, Score
from lanewise.core.weights.formats import F32, FLOAT_TYPES, FORMATS, Q8_0, Format
from lanewise.core.weights.matrices import Experts

_HOST_EXPERTS, _HOST_OUTPUTS = 24, 80  # on the CPU, where neither orders a sum
_VOCAB = 50
_LOG_STEPS = 2**7  # log(1 + x) magnifies the sum's rounding by 1 / x, until a series takes over


def _slots(rows: Tensor) -> Tensor:
    """Copied from the host, as a round's are. The router reads them before it awaits the kernel before it."""
    return torch.zeros(len(rows), dtype=torch.int32).to(rows.device)


@dataclass(frozen=True)
class Route(Rowwise):
    """A result is a row's experts, then their weights. Inputs lie on a coarse grid, so keys tie or are far apart."""

    count: int
    used: int
    score: Score = "softmax"
    biased: bool = False
    tabled: bool = False  # the random table repeats experts
    gained: bool = False

    def make(self, values: Values) -> Inputs:
        bias = values.integers(0, 3, self.count) / 16 if self.biased else None
        logits = values.plant(values.integers(-12, 12, values.count, self.count) / 4)
        table = values.integers(0, self.count, _VOCAB, self.used).int() if self.tabled else None
        tokens = values.integers(0, _VOCAB, values.count).int()
        gains = values.normal(self.count) if self.gained else None
        return Inputs((logits, tokens), Router(self.used, self.score, bias, 2.5, table, gains))

    def launch(self, ops: Ops, router: Router, logits: Tensor, tokens: Tensor) -> Tensor:
        routes = ops.route(logits, router, _slots(logits), tokens)
        return torch.cat([routes.experts.float(), routes.weights], 1)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        experts, weights = reference.route(inputs.rows[0], inputs.shared, inputs.rows[1])
        steps = 2 * bounds.sigmoid_steps(2 * inputs.rows[0]).amax(1, keepdim=True) + self.used + CALL + 1 + self.gained
        if self.score == "sqrt_softplus":
            steps += _LOG_STEPS
        errors = weights.abs() * bounds.steps(steps) + FLUSHED
        return Expected(torch.cat([experts, weights], 1), torch.cat([0 * experts, errors], 1), loose=True)


@dataclass(frozen=True, repr=False)
class ExpertMatmul(Rowwise):
    """A result is all of a row's products. The first expert is busier than any tile is high, and the last are idle."""

    format: Format
    count: int
    used: int
    outputs: int
    columns: int
    paired: bool = False  # each pair has its own input, as in a down projection

    def __repr__(self) -> str:
        return f"ExpertMatmul({self.format.name}, {self.used} of {self.count}, {self.outputs}, {self.columns})"

    @property
    def variants(self) -> Hashable:
        return ExpertMatmul, self.format

    def fitted(self, rig: Rig) -> Sequence[Case]:
        if rig.device is None:
            return [replace(self, format=form) for form in formats_on(rig) if self.columns % form.block == 0]
        small = replace(self, count=min(self.count, _HOST_EXPERTS), outputs=min(self.outputs, _HOST_OUTPUTS))
        return [small if rig.slow else self] if self.format in formats_on(rig) else []

    def has(self, gate: Gate) -> bool:
        return gate is not Gate.SUMS or self.format in (Q8_0, *FLOAT_TYPES)

    def ways(self, rig: Rig) -> Sequence[int]:
        return (2,) if rig.interpreted and self != _RICHEST else rig.row_counts

    def inputs(self, rig: Rig, diet: Diet) -> Inputs:
        count = self.ways(rig)[0]
        return self.make(Values(rig, diet, count, [spot % count for spot in range(6)]))

    def make(self, values: Values) -> Inputs:
        shape, stack = (self.used if self.paired else 1, self.columns), (self.count, self.used)
        logits = values.normal(values.count, self.count) - torch.linspace(0, 3, self.count, device=values.device)
        logits[:, 0] += 9
        if values.exact:
            stored = integer_matrix(self.format, values.integers(0, 16, self.count * self.outputs, self.columns))
            x, weights = values.integers(0, 32, values.count, *shape), weights_of(values.rig, stored, stack)
        else:
            x, weights = values.rows(*shape), random_weights(values, self.format, self.outputs, self.columns, stack)
        return Inputs((logits, x), weights, values.exact)

    def launch(self, ops: Ops, weights: Weights, logits: Tensor, x: Tensor) -> Tensor:
        assert isinstance(weights.packed, Experts)
        routes = ops.route(logits, Router(self.used), _slots(logits))
        return ops.expert_matmul(ops.operand(x.flatten(0, 1)), weights.packed, routes).view(len(x), -1)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        weights: Weights = inputs.shared
        experts, _ = reference.route(inputs.rows[0], Router(self.used))
        x = inputs.rows[1].double().expand(-1, self.used, -1)
        values, errors = x.new_empty(2, *experts.shape, len(weights.picked))
        for expert, own in enumerate(
            zip(weights.values.chunk(self.count), weights.errors.chunk(self.count), strict=True)
        ):
            pairs = experts == expert
            values[pairs], errors[pairs] = expected_product(rig, x[pairs], *own, x.new_zeros(1), inputs)
        columns = (torch.arange(self.used, device=x.device)[:, None] * self.outputs + weights.picked).flatten()
        return Expected(values.flatten(1), errors.flatten(1), loose=True, columns=columns)


@dataclass(frozen=True)
class Combine(Rowwise):
    width: int
    used: int
    gated: bool = False

    sums = True

    def make(self, values: Values) -> Inputs:
        sizes = (self.used, self.width), (self.used,), (self.width,), (self.width,), (1,)
        if values.exact:
            y, weights, residual, shared, gate = (values.integers(0, 512, values.count, *size) for size in sizes)
            return Inputs((y, weights, residual, 0 * shared, gate), exact=True)
        return Inputs(tuple(values.rows(*size) for size in sizes))

    def launch(self, ops: Ops, _: Any, y: Tensor, weights: Tensor, residual: Tensor, *gated: Tensor) -> Tensor:
        routes = Routes(torch.zeros(weights.shape, dtype=torch.int32, device=y.device), weights.contiguous())
        return ops.combine(y.flatten(0, 1), routes, residual, (gated[0], gated[1]) if self.gated else None)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        y, weights, residual, shared, gate = (tensor.double() for tensor in inputs.rows)
        extra = shared * gate.sigmoid() if self.gated else 0 * residual.nan_to_num(0, 0, 0)
        terms = torch.cat([y * weights[..., None], residual[:, None], extra[:, None]], 1)
        errors = bounds.steps(self.used + 2 + bounds.sigmoid_steps(gate)) * terms.abs().sum(1)
        return bounds.exact(terms.sum(1)) if inputs.exact else Expected(terms.sum(1), errors, loose=True)


@dataclass(frozen=True)
class BiasedCombine(Combine):
    """Pairs take experts by their rank, from the last to the first."""

    sums = False

    def make(self, values: Values) -> Inputs:
        return replace(super().make(values), shared=values.normal(self.used, self.width))

    def launch(self, ops: Ops, biases: Tensor, y: Tensor, weights: Tensor, residual: Tensor, *gated: Tensor) -> Tensor:
        experts = torch.arange(self.used, dtype=torch.int32, device=y.device).flip(0).repeat(len(y), 1)
        return ops.combine(y.flatten(0, 1), Routes(experts, weights.contiguous()), residual, biases=biases)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        y, *others = inputs.rows
        return super().expected(rig, Inputs((y + inputs.shared.flip(0), *others)))


_CPU, _GPU = "lanewise.core.kernels.cpu.experts", "lanewise.core.kernels.gpu.experts"
_RICHEST = ExpertMatmul(Q8_0, 5, 2, 80, 288)
_LOWEST, _HIGHEST = (
    "tl.min(tl.where(left & (keys == best), expert, BLOCK))",
    "tl.max(tl.where(left & (keys == best), expert, 0))",
)

ROUTE = Operation(
    "route",
    edges=[
        Route(70, 5, "sigmoid", biased=True),
        Route(70, 5),
        Route(4, 4, gained=True),
        Route(9, 4, "sqrt_softplus", tabled=True),
    ],
    cpu=[
        kernel(_CPU, "route", Control(Gate.BOUND, "gives ties to the higher id", "] > keys[best]", "] >= keys[best]")),
    ],
    gpu=[
        kernel(
            _GPU,
            "_route",
            Control(Gate.BOUND, "gives ties to the higher id", _LOWEST, _HIGHEST),
            Control(Gate.NON_FINITE, "passes over NaN", "keys == keys, keys, _INF", "keys == keys, keys, -_INF"),
        )
    ],
)

EXPERT_MATMUL = Operation(
    "expert_matmul",
    edges=[
        _RICHEST,
        ExpertMatmul(F32, 3, 2, 67, 37, paired=True),
        *(ExpertMatmul(form, 3, 1, 40, 256) for form in FORMATS if form not in (Q8_0, F32)),
    ],
    dots=True,
    cpu=[
        kernel(
            f"{CPU_PRODUCTS}.tasks",
            "over_panels",
            Control(Gate.BOUND, "reads the first expert only", "[expert * each + ", "["),
        ),
        kernel(_CPU, "group", Control(Gate.MEMORY, "leaves out a group", "0, 0] = groups", "0, 0] = groups - 1")),
    ],
    gpu=[
        kernel(
            _GPU,
            "_matmul",
            Control(Gate.BOUND, "reads the first expert only", "(start // rows)", "(0 * start)"),
            Control(Gate.MEMORY, "leaves out a tile", "tile <= count", "tile < count"),
        )
    ],
)

COMBINE = Operation(
    "combine",
    edges=[Combine(600, 3, gated=True), Combine(37, 8)],
    cpu=[
        kernel(_CPU, "combine", Control(Gate.BOUND, "has one weight for all", "weights[row, rank]", "weights[row, 0]"))
    ],
    gpu=[
        kernel(
            _GPU,
            "_combine",
            Control(Gate.SUMS, "sums in float16", "pair), total)", "pair), total.to(tl.float16).to(tl.float32))"),
        )
    ],
)

BIASED_COMBINE = Operation(
    "biased_combine",
    edges=[BiasedCombine(600, 3)],
    cpu=[kernel(_CPU, "combine", Control(Gate.BOUND, "goes by rank", "biases[experts[row, rank]]", "biases[rank]"))],
    gpu=[kernel(_GPU, "_combine", Control(Gate.BOUND, "goes by rank", "tl.load(experts + pair) *", "rank *"))],
)
