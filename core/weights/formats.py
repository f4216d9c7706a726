"""The formats that weights are stored in, and a tensor as its file holds it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    """A row is a run of blocks, each holding `block` weights in `block_bytes` bytes."""

    name: str
    ggml_id: int
    block: int
    block_bytes: int

    def row_bytes(self, columns: int) -> int:
        return columns // self.block * self.block_bytes


F32 = Format("F32", 0, 1, 4)
F16 = Format("F16", 1, 1, 2)
BF16 = Format("BF16", 30, 1, 2)
Q8_0 = Format("Q8_0", 8, 32, 34)
Q4_0 = Format("Q4_0", 2, 32, 18)
Q4_K = Format("Q4_K", 12, 256, 144)
Q5_K = Format("Q5_K", 13, 256, 176)
Q6_K = Format("Q6_K", 14, 256, 210)

FORMATS = (F32, F16, BF16, Q8_0, Q4_0, Q4_K, Q5_K, Q6_K)
FLOAT_TYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}


@dataclass(frozen=True, eq=False)
class Stored:
    """A matrix in its file's format."""

    format: Format
    data: Tensor  # uint8 [rows, bytes in a row]; may map the file, so never written to

    @property
    def rows(self) -> int:
        return self.data.shape[0]

    @property
    def columns(self) -> int:
        return self.data.shape[1] // self.format.block_bytes * self.format.block

    def take(self, rows: Tensor | slice) -> "Stored":
        """Whole rows can be picked or reordered in any format."""
        return Stored(self.format, self.data[rows])
