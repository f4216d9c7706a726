"""A decoder for each format. It reads a block as the file lays it out, for one row in each lane."""

from lanewise.core.kernels.cpu.decoders import floats, grids, levels, linear, rocmfp
from lanewise.core.kernels.cpu.decoders.parts import Decoder

__all__ = ["DECODERS", "Decoder"]

DECODERS = floats.DECODERS | linear.DECODERS | levels.DECODERS | grids.DECODERS | rocmfp.DECODERS
