"""DFlash: a few layers that guess a block of tokens at once, attending to the target's residuals."""

from lanewise.core.drafters.dflash.config import Defaults
from lanewise.core.drafters.dflash.dialects import is_dflash
from lanewise.core.drafters.dflash.loader import config_for, load_dflash

__all__ = ["Defaults", "config_for", "is_dflash", "load_dflash"]
