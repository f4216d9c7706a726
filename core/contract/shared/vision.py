"""What images ask for: a tower's operations, and three positions in a decoder's attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import CALL, HALF, HALF_FLOOR, Expected, steps
from lanewise.core.contract.cases import Case, Inputs, Rowwise
from lanewise.core.contract.registry import Control, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared.attention import Attend
from lanewise.core.contract.shared.matmul import Matmul
from lanewise.core.contract.shared.rows import EPS, Plain
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels import reference
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Operand, Ops
from lanewise.core.kernels.vision import reference as vision
from lanewise.core.kernels.vision import vision_kernels
from lanewise.core.model.vit import Sizes
from lanewise.core.state.cache_types import LARGEST_HALF
from lanewise.core.state.kinds import Kind, Pools
from lanewise.core.weights.formats import BF16

_CPU, _GPU = "lanewise.core.kernels.vision.cpu", "lanewise.core.kernels.vision.gpu"
_TILE = 64  # the fewest keys between two rescalings of a running softmax


@dataclass(frozen=True)
class LayerNorm(Rowwise):
    width: int

    def make(self, values: Values) -> Inputs:
        return Inputs((1 + values.outliers(self.width),), (values.normal(self.width), values.normal(self.width)))

    def launch(self, ops: Ops, shared: tuple[Tensor, Tensor], x: Tensor) -> Tensor:
        return vision_kernels(ops).layer_norm(x, *shared, EPS)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        """A mean that is off by d moves each centred value, and their deviation, by at most d."""
        x, (weight, bias) = inputs.rows[0].double(), inputs.shared
        result = vision.layer_norm(x, weight, bias, EPS)
        drift = steps(self.width + float(CALL)) * x.abs().mean(1, keepdim=True)
        drift, sizes = drift / (x.var(1, correction=0, keepdim=True) + EPS).sqrt(), (result - bias).abs()
        errors = drift * (weight.abs() + sizes) + steps(bounds.norm_steps(self.width) + 2.0) * sizes
        return Expected(result, errors + steps(1.0) * result.abs())


@dataclass(frozen=True)
class Gelu(Rowwise):
    width: int
    exact: bool = False

    def make(self, values: Values) -> Inputs:
        return Inputs((4 * values.rows(self.width),))

    def launch(self, ops: Ops, shared: None, x: Tensor) -> Operand:
        return vision_kernels(ops).gelu(x, self.exact)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        """The tanh form is judged as geglu is. In the exact one, erf's error is a share of 1, and so of x."""
        (x,) = inputs.rows
        count = 2.0 if self.exact else 6 * bounds.sigmoid_steps(reference.gelu_argument(x))
        expected = bounds.operand(rig, vision.gelu(x, self.exact), count)
        share = steps(CALL + 1.0) if self.exact else bounds.FLUSHED
        return Expected(expected.values, expected.errors + x.abs().double() * share)


@dataclass(frozen=True)
class Overlay(Rowwise):
    width: int

    def make(self, values: Values) -> Inputs:
        return Inputs((values.rows(self.width), values.rows(self.width), values.integers(0, 2, values.count).int()))

    def launch(self, ops: Ops, shared: None, x: Tensor, other: Tensor, marks: Tensor) -> Tensor:
        return vision_kernels(ops).overlay(x, other, marks)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        x, other, marks = inputs.rows
        return bounds.exact(torch.where(marks[:, None] != 0, other, x))


@dataclass(frozen=True)
class AttendAll(Rowwise):
    """A row is a whole image."""

    heads: int
    size: int
    patches: int
    turned: bool = True

    sums = True

    def fitted(self, rig: Rig) -> Sequence[Case]:
        return [replace(self, patches=min(self.patches, 150)) if rig.slow else self]

    def ways(self, rig: Rig) -> Sequence[int]:
        return 3, 1

    def make(self, values: Values) -> Inputs:
        qkv, angles = values.rows(self.patches, 3, self.heads * self.size), values.normal(self.patches, self.size // 2)
        if values.exact:  # every weight is then 1
            qkv[:, :, 0], qkv[:, :, 2] = 0, values.integers(1024, 2048, *qkv[:, :, 2].shape)
        turns = torch.stack([angles.cos(), angles.sin()], 1) if self.turned else None
        return Inputs((qkv.flatten(2),), turns, values.exact)

    def launch(self, ops: Ops, turns: Tensor | None, images: Tensor) -> Tensor:
        return torch.stack([vision_kernels(ops).attend_all(qkv, self.heads, turns) for qkv in images])

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        results, errors = zip(*(self._of_image(rig, qkv, inputs) for qkv in inputs.rows[0]), strict=True)
        return Expected(torch.stack(results).flatten(1), torch.stack(errors).flatten(1), loose=True)

    def _of_image(self, rig: Rig, qkv: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The bound is that of `Attend`."""
        halves, keys = rig.halves, self.patches
        q, k, v = vision.heads(qkv, self.heads, inputs.shared)
        if halves:
            q, k, v = (x.clamp(-LARGEST_HALF, LARGEST_HALF) for x in (q, k, v))
        seen, weights = qkv.new_ones(keys, keys, dtype=torch.bool), reference.scores(q, k).softmax(-1)
        result = reference.weighted(weights, v, seen)
        if inputs.exact:
            return result, steps(2.0 * CALL) * result

        def largest(x: Tensor) -> Tensor:
            return x.abs() + steps(4.0) * x.hypot(x.roll(self.size // 2, 2)) + (HALF * x.abs() + HALF_FLOOR) * halves

        sizes, most = reference.scores(q.abs(), k.abs()), reference.scores(largest(q), largest(k))
        drift = (most - sizes + steps(self.size + 2.0 * CALL) * most).amax(-1, keepdim=True)
        shares = (2 * drift).expm1() + 2 * steps(keys + 2 * CALL * (keys / _TILE + 2)) + 2 * HALF * halves
        return result, reference.weighted(weights * shares + HALF_FLOOR * halves, v.abs(), seen) + HALF_FLOOR * halves


@dataclass(frozen=True)
class AttendPlaced(Attend):
    """Each row has three positions, which lie some way before and after its index."""

    sections: tuple[int, int, int] = (11, 11, 10)

    def make(self, values: Values) -> Inputs:
        inputs, offsets = super().make(values), values.integers(-40, 40, values.count, 3).int()
        return Inputs((*inputs.rows, offsets), replace(inputs.shared, sections=self.sections), inputs.exact)

    def launch(
        self, ops: Ops, attention: Attention, pools: Pools, kinds: Sequence[Kind], layout: Layout, *rows: Tensor
    ) -> Tensor:
        return super().launch(ops, attention, pools, kinds, replace(layout, offsets=rows[3].flatten()), *rows[:3])

    def _turned(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, offsets = inputs.rows
        return reference.heads(q, k, v, inputs.shared, offsets)


def tower(sizes: Sizes, *, patches: int, turned: bool, out_width: int) -> list[Case]:
    """What a vision transformer's blocks launch, and the laying of their rows over a round's embeddings."""
    width, ffn_width = sizes.width, sizes.ffn_width
    return [
        *(
            Matmul(BF16, *shape)
            for shape in ((3 * width, width), (width, width), (ffn_width, width), (width, ffn_width))
        ),
        Plain(width),
        LayerNorm(width),
        Gelu(ffn_width),
        AttendAll(sizes.heads, width // sizes.heads, patches, turned),
        Overlay(out_width),
    ]


LAYER_NORM = Operation(
    "layer_norm",
    edges=[LayerNorm(1120), LayerNorm(37)],
    cpu=[kernel(_CPU, "_layer_norm", Control(Gate.BOUND, "keeps the mean", "0.0) - mean", "0.0)"))],
    gpu=[kernel(_GPU, "_layer_norm", Control(Gate.BOUND, "centres its padding", "- mean, 0.0)", "- mean, -mean)"))],
)

GELU = Operation(
    "gelu",
    edges=[Gelu(1120, exact=True), Gelu(37)],
    cpu=[kernel(_CPU, "_gelu", Control(Gate.BOUND, "always approximates", "if exact:", "if exact < 0:"))],
    gpu=[kernel(_GPU, "_gelu", Control(Gate.BOUND, "always approximates", "if EXACT else", "if False else"))],
)

OVERLAY = Operation(
    "overlay",
    edges=[Overlay(1120), Overlay(37)],
    cpu=[kernel(_CPU, "_overlay", Control(Gate.BOUND, "reads the first mark", "marks[row]", "marks[0]"))],
    gpu=[kernel(_GPU, "_overlay", Control(Gate.BOUND, "reads the first mark", "marks + row", "marks"))],
)

ATTEND_ALL = Operation(
    "attend_all",
    edges=[AttendAll(2, 72, 70), AttendAll(3, 24, 5), AttendAll(1, 64, 128, turned=False)],
    dots=True,
    cpu=[
        kernel(_CPU, "_split_heads", Control(Gate.BOUND, "turns the values", "part < 2", "part < 3")),
        kernel(_CPU, "_attend_all", Control(Gate.BOUND, "keeps an old total", "shrink, total)", "1.0, total)")),
    ],
    gpu=[
        kernel(_GPU, "_split_heads", Control(Gate.BOUND, "turns the values", "part < 2", "part < 3")),
        kernel(_GPU, "_attend_all", Control(Gate.BOUND, "sees the padding", "start + key < rows", "key < rows")),
    ],
)

ATTEND_PLACED = Operation(
    "attend_placed",
    edges=[AttendPlaced(2, 1, 48, rotated=24, sections=(7, 3, 2))],
    dots=True,
    cpu=[
        kernel(
            "lanewise.core.kernels.cpu.attention",
            "_rotate",
            Control(Gate.BOUND, "outruns its sections", "i < 3 * sections[i % 3]", "True"),
        )
    ],
    gpu=[
        kernel(
            "lanewise.core.kernels.gpu.heads",
            "_prepare_heads",
            Control(Gate.BOUND, "outruns its sections", "tl.where(pair < 3 * section, pair % 3, 0)", "pair % 3"),
        )
    ],
)

TOWER_OPERATIONS = (LAYER_NORM, GELU, ATTEND_ALL, OVERLAY)
