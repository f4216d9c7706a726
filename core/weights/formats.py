"""The formats that weights are stored in, and a tensor as its file holds it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lanewise.core.weights.cuts import Shard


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
Q4_1 = Format("Q4_1", 3, 32, 20)
Q5_0 = Format("Q5_0", 6, 32, 22)
Q5_1 = Format("Q5_1", 7, 32, 24)
Q2_K = Format("Q2_K", 10, 256, 84)
Q3_K = Format("Q3_K", 11, 256, 110)
Q4_K = Format("Q4_K", 12, 256, 144)
Q5_K = Format("Q5_K", 13, 256, 176)
Q6_K = Format("Q6_K", 14, 256, 210)
IQ4_NL = Format("IQ4_NL", 20, 32, 18)
IQ4_XS = Format("IQ4_XS", 23, 256, 136)
MXFP4 = Format("MXFP4", 39, 32, 17)
NVFP4 = Format("NVFP4", 40, 64, 36)
NVFP4_MODELOPT = Format("NVFP4_MODELOPT", -1, 16, 9)  # no GGUF holds it: a scale, then the codes in order
IQ1_S = Format("IQ1_S", 19, 256, 50)
IQ1_M = Format("IQ1_M", 29, 256, 56)
IQ2_XXS = Format("IQ2_XXS", 16, 256, 66)
IQ2_XS = Format("IQ2_XS", 17, 256, 74)
IQ2_S = Format("IQ2_S", 22, 256, 82)
IQ3_XXS = Format("IQ3_XXS", 18, 256, 98)
IQ3_S = Format("IQ3_S", 21, 256, 110)
ROCMFP2 = Format("Q2_0_ROCMFP2", 107, 32, 10)
ROCMFP3 = Format("Q3_0_ROCMFPX", 104, 32, 14)
ROCMFP4 = Format("Q4_0_ROCMFP4", 100, 32, 18)
ROCMFP4_FAST = Format("Q4_0_ROCMFP4_FAST", 101, 32, 17)
ROCMFP6 = Format("Q6_0_ROCMFPX", 102, 32, 26)
ROCMFP8 = Format("Q8_0_ROCMFPX", 103, 32, 33)
# No GGUF holds the next five. A block starts with a float32 scale; in the integers, a word with the zero point follows.
FP8_32 = Format("FP8_32", -1, 32, 36)
FP8_128 = Format("FP8_128", -1, 128, 132)
INT4_32 = Format("INT4_32", -1, 32, 22)
INT4_128 = Format("INT4_128", -1, 128, 70)
INT8_32 = Format("INT8_32", -1, 32, 38)
I32 = Format("I32", 26, 1, 4)  # ids, not weights
I64 = Format("I64", 27, 1, 8)

FLOAT_TYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}
LINEAR_FORMATS = (Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K)  # codes stand for evenly spaced values
NVFP4_FORMATS = (NVFP4, NVFP4_MODELOPT)  # 4-bit floats, with an 8-bit float for every 16
LEVEL_FORMATS = (IQ4_NL, IQ4_XS, MXFP4, *NVFP4_FORMATS)  # a code picks one of 16 levels
GRID_FORMATS = (IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S)  # an index picks the magnitudes of 4 or 8 weights
ROCMFP_FORMATS = (ROCMFP2, ROCMFP3, ROCMFP4, ROCMFP4_FAST, ROCMFP6, ROCMFP8)  # Lucebox's own, with 8-bit scales
TERNARY_FORMATS = (IQ1_S, IQ1_M)  # an index picks 8 weights of -1, 0 or 1, which are then moved by an eighth
FP8_FORMATS = (FP8_32, FP8_128)  # E4M3
INTEGER_FORMATS = (INT4_32, INT4_128, INT8_32)  # a code less its block's zero point
FORMATS = (
    *FLOAT_TYPES, *LINEAR_FORMATS, *LEVEL_FORMATS, *GRID_FORMATS, *ROCMFP_FORMATS, *TERNARY_FORMATS, *FP8_FORMATS,
    *INTEGER_FORMATS,
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Stored:
    """A matrix in its file's format."""

    format: Format
    data: Tensor  # uint8 [rows, bytes in a row]; may map the file, so never written to
    # It multiplies every weight, and back ends apply it to their float32 sums. A stack of experts may have one for each
    # of its equal runs of rows: float32 [experts], on the host.
    scale: float | Tensor = 1.0
    shard: Shard | None = None  # if it is one rank's part

    @property
    def rows(self) -> int:
        return self.data.shape[0]

    @property
    def columns(self) -> int:
        return self.data.shape[1] // self.format.block_bytes * self.format.block

    @property
    def blocks(self) -> Tensor:
        """uint8 [rows, blocks in a row, bytes in a block]."""
        return torch.unflatten(self.data, 1, (-1, self.format.block_bytes))

    @property
    def scales(self) -> tuple[float, ...]:
        """The global scale, or each expert's."""
        return tuple(self.scale.tolist()) if isinstance(self.scale, Tensor) else (self.scale,)

    def take(self, rows: Tensor | slice) -> "Stored":
        """Whole rows can be picked or reordered in any format."""
        if isinstance(self.scale, Tensor):
            return replace(self, data=self.data[rows], scale=self.row_scales()[rows, 0].cpu())
        return replace(self, data=self.data[rows])

    def row_scales(self) -> Tensor:
        """Each row's global scale: float32 [rows, 1], on the device that holds the data."""
        scales = torch.as_tensor(self.scale, dtype=torch.float32, device=self.data.device).reshape(-1, 1)
        return scales.repeat_interleave(self.rows // len(scales), 0)


class Blank(Stored):
    """Stands for a matrix that another device holds. It reads as zeros, takes no room, and packs to its shape alone."""

    @classmethod
    def of(cls, rows: int, columns: int) -> "Blank":
        return cls(F32, torch.zeros(1, F32.row_bytes(columns), dtype=torch.uint8).expand(rows, -1))
