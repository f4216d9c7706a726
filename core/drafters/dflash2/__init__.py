"""DFlash2: a DFlash with a convolution around each sublayer, and a selector that weighs a guess by the one before."""

from lanewise.core.drafters.dflash2.config import Training
from lanewise.core.drafters.dflash2.drafter import SelectingDrafter
from lanewise.core.drafters.dflash2.loader import load_dflash2
from lanewise.core.drafters.dflash2.network import DFlash2
from lanewise.core.drafters.dflash2.sizes import Sizes

__all__ = ["DFlash2", "SelectingDrafter", "Sizes", "Training", "load_dflash2"]
