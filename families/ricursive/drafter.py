"""The drafter that is made for a Ripple: DFlash2."""

from lanewise.core.drafters.dflash import Defaults, load_dflash
from lanewise.core.drafters.dflash2 import Training, load_dflash2
from lanewise.core.drafters.models import DrafterSettings, DraftNetwork
from lanewise.core.model import Model
from lanewise.core.weights.checkpoint import Checkpoint

DEFAULTS = Defaults(mask_token=100_278, rope_base=1e4, taps=(1, 20, 39, 58, 77))
TRAINING = Training(context=16_384, full_layers_turn=False)


def load_drafter(checkpoint: Checkpoint, target: Model, settings: DrafterSettings) -> DraftNetwork | None:
    network = load_dflash2(checkpoint, target, settings, DEFAULTS, TRAINING)
    return network or load_dflash(checkpoint, target, settings, DEFAULTS)
