"""How weights lie in memory: as the file's own bytes, with each panel of rows transposed.

Byte i of a panel's rows is one cache line, so one load gives a decoder that byte for many rows, one in each lane.
Formats that are multiplied as integers are transposed by 16-bit words, and float formats by whole values.
No format needs a packer of its own, and none grows.
"""

import operator
from typing import Any, TypeAlias

import torch
from llvmlite import ir
from numba import extending, types
from torch import Tensor

from lanewise.core.kernels.cpu.arrays import address
from lanewise.core.kernels.cpu.jit import Emitter, Value, primitive
from lanewise.core.kernels.cpu.vectors import VectorType
from lanewise.core.weights.formats import Stored

Block: TypeAlias = Any  # one block of several rows; item i is the int32 vector of their unsigned bytes at i

PANEL = 64  # rows

_UNITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def transpose(stored: Stored, unit_bytes: int) -> Tensor:
    """[panels, units in a row, PANEL], with zeros for the rows that the last panel lacks."""
    units = stored.data.view(_UNITS[unit_bytes])
    whole, rest = divmod(stored.rows, PANEL)
    panels = torch.empty(whole + bool(rest), units.shape[1], PANEL, dtype=units.dtype)
    panels[:whole] = units[: whole * PANEL].reshape(whole, PANEL, units.shape[1]).mT
    if rest:
        panels[whole] = 0
        panels[whole, :, :rest] = units[-rest:].T
    return panels


class BlockType(types.Type):  # type: ignore[misc]
    def __init__(self, unit: Any, lanes: int) -> None:
        self.unit, self.lanes = unit, lanes
        super().__init__(f"Block({unit}, {lanes})")


def _model(manager: Any, block: BlockType) -> Any:
    return extending.models.PrimitiveModel(manager, block, ir.IntType(block.unit.bitwidth).as_pointer())


extending.register_model(BlockType)(_model)


@primitive(lambda panel, index, lanes: BlockType(panel.dtype, lanes.literal_value))
def block_at(emitter: Emitter, panel: Value, index: Value, lanes: Value) -> Any:
    """The block of `lanes` rows that starts at the index (unit, row) of a panel."""
    return address(emitter, panel, index)


@primitive(lambda block, index: VectorType(types.int32, block.lanes), operator.getitem, on=(BlockType,))
def _units(emitter: Emitter, block: Value, index: Value) -> Any:
    builder, unit = emitter.builder, emitter.cast(index, types.int64)
    pointer = builder.gep(block.llvm, [builder.mul(unit, unit.type(PANEL))])
    stored = ir.VectorType(emitter.llvm_type(block.type.unit), block.type.lanes)
    units = builder.load(builder.bitcast(pointer, stored.as_pointer()), align=1)
    return builder.zext(units, emitter.llvm_type(emitter.result))
