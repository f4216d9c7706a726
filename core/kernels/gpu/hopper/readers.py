"""The formats that the CUDA kernels read."""

from dataclasses import dataclass

from lanewise.core.kernels.ops import Matrix
from lanewise.core.weights import formats
from lanewise.core.weights.blocks import IQ4_LEVELS, MXFP4_LEVELS

SOURCES = ("decoders.cuh", "grids.cuh", "parts.cuh")  # that come before a kernel's own


@dataclass(frozen=True)
class Reader:
    """A structure of decoders.cuh or grids.cuh, with its SLOT and TABLE."""

    name: str
    slot_bytes: int
    table_bytes: int = 0


def _levels(levels: tuple[int, ...]) -> Reader:
    table = bytes(level + 128 for level in levels)
    words = ", ".join(hex(int.from_bytes(table[at : at + 4], "little")) for at in range(0, 16, 4))
    return Reader(f"Levels<{words}>", 1152)


READERS = {
    formats.Q2_K: Reader("Q2_K", 768),
    formats.Q3_K: Reader("Q3_K", 1024),
    formats.Q4_K: Reader("Q4_K", 1280),
    formats.Q5_K: Reader("Q5_K", 1536),
    formats.Q6_K: Reader("Q6_K", 1792),
    formats.Q8_0: Reader("Q8_0", 2176),
    formats.IQ2_XXS: Reader("IQ2_XXS", 640, 32 << 10),
    formats.IQ2_XS: Reader("IQ2_XS", 704, 64 << 10),
    formats.IQ2_S: Reader("IQ2_S", 704, 64 << 10),
    formats.IQ3_XXS: Reader("IQ3_XXS", 896, 32 << 10),
    formats.IQ3_S: Reader("IQ3_S", 1024, 64 << 10),
    formats.MXFP4: _levels(MXFP4_LEVELS),
    **dict.fromkeys((formats.IQ4_NL, formats.IQ4_XS), _levels(IQ4_LEVELS)),
    **dict.fromkeys(formats.NVFP4_FORMATS, Reader("NVFP4", 1152)),
    **dict.fromkeys(formats.FLOAT_TYPES, Reader("F16", 4096)),
}


def table_bytes(weights: Matrix) -> int:
    """The shared memory that a program keeps for its part's table."""
    return max(READERS[part.format].table_bytes for part in weights.parts)


def constants(weights: Matrix) -> dict[str, object]:
    """The macros that every kernel needs of its matrix."""
    names = ", ".join(READERS[part.format].name for part in weights.parts)
    return {"FORMATS": names, "TABLE_BYTES": table_bytes(weights)}
