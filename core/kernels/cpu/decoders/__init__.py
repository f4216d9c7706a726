"""A decoder for each format. It reads a block as the file lays it out, for one row in each lane."""

from lanewise.core.kernels.cpu.decoders import floats, grids, levels, linear, rocmfp, ternary

LINEAR_DECODERS = linear.DECODERS
FLOAT_DECODERS = floats.DECODERS | levels.DECODERS | grids.DECODERS | rocmfp.DECODERS | ternary.DECODERS
DECODERS = LINEAR_DECODERS.keys() | FLOAT_DECODERS.keys()
