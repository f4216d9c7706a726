"""The readers of packed weights that multiply nothing: the embedding, and a GPU's float16 copy."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lanewise.core.contract.bounds import Expected
from lanewise.core.contract.cases import Case, Inputs, Rowwise
from lanewise.core.contract.registry import Control, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared.matmul import CPU_PRODUCTS
from lanewise.core.contract.shared.weights import HOST_ROWS, Weights, formats_on, random_weights
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels.ops import Ops
from lanewise.core.weights.formats import F16, FLOAT_TYPES, FORMATS, Q8_0, Format


@dataclass(frozen=True, repr=False)
class Embed(Rowwise):
    format: Format
    vocab: int
    width: int

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.format.name}, {self.vocab}, {self.width})"

    @property
    def variants(self) -> Hashable:
        return self.format

    def fitted(self, rig: Rig) -> Sequence[Case]:
        if rig.device is None and type(self) is Embed:
            return [replace(self, format=form) for form in formats_on(rig) if self.width % form.block == 0]
        vocab = min(self.vocab, HOST_ROWS) if rig.slow else self.vocab
        return [replace(self, vocab=vocab)] if self.format in formats_on(rig) else []

    def has(self, gate: Gate) -> bool:
        return self.format in FLOAT_TYPES if gate is Gate.NON_FINITE else super().has(gate)

    def make(self, values: Values) -> Inputs:
        table = random_weights(values, self.format, self.vocab, self.width)
        return Inputs((table.picked[_places(values.count, table)].int(),), table)

    def launch(self, ops: Ops, table: Weights, tokens: Tensor) -> Tensor:
        return ops.embed(table.packed, tokens)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        places = _places(len(inputs.rows[0]), inputs.shared)
        return Expected(inputs.shared.values[places], inputs.shared.errors[places])


@dataclass(frozen=True, repr=False)
class FloatEmbed(Embed):
    """The CPU reads the formats that it does not multiply as integers with another kernel."""


@dataclass(frozen=True, repr=False)
class Dequantise(Embed):
    def launch(self, ops: Any, table: Weights, tokens: Tensor) -> Tensor:
        from lanewise.core.kernels.gpu import matmul

        copy = matmul.dequantise(ops.chip, table.packed.parts[0])
        return super().launch(ops, replace(table, packed=replace(table.packed, parts=(copy,))), tokens)


def _places(count: int, table: Weights) -> Tensor:
    """Which of the picked rows each token is: those at both ends first."""
    return (torch.arange(count, device=table.picked.device) - 8) % len(table.picked)


def _edges(case: type[Embed], formats: Sequence[Format]) -> list[Embed]:
    return [case(form, 130, 160 if form.block <= 32 else 512) for form in (Q8_0, *formats)]


_EVEN_ROWS = Control(Gate.BOUND, "reads only even rows", "divmod(tokens[row], ", "divmod(tokens[row] // 2 * 2, ")

EMBED = Operation(
    "embed",
    edges=_edges(Embed, FORMATS),
    cpu=[kernel(f"{CPU_PRODUCTS}.integers", "embed", _EVEN_ROWS)],
    gpu=[
        kernel(
            "lanewise.core.kernels.gpu.matmul",
            "_embed",
            Control(Gate.BOUND, "reads only half of a tile", "token % TILE", "token % (TILE // 2)"),
        )
    ],
)

FLOAT_EMBED = Operation(
    "float_embed", edges=[FloatEmbed(F16, 130, 160)], cpu=[kernel(f"{CPU_PRODUCTS}.floats", "embed", _EVEN_ROWS)]
)

DEQUANTISE = Operation(
    "dequantise",
    edges=_edges(Dequantise, [form for form in FORMATS if form not in FLOAT_TYPES]),
    gpu=[
        kernel(
            "lanewise.core.kernels.gpu.matmul",
            "_dequantise",
            Control(Gate.MEMORY, "skips a column", "within, weights)", "within, weights, column[None, :] > 0)"),
        )
    ],
)
