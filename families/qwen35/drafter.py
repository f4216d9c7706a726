"""The drafters that are made for a Qwen3.5: DFlash, DFlash2, and its own MTP head."""

from lanewise.core.drafters.dflash import Defaults, load_dflash
from lanewise.core.drafters.dflash2 import Training, load_dflash2
from lanewise.core.drafters.models import DrafterSettings, DraftNetwork
from lanewise.core.model import Model
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.families.qwen35.forward import Qwen35
from lanewise.families.qwen35.mtp import load_mtp, load_mtp_file

_DFLASH = Defaults(mask_token=248_070, rope_base=1e7)


def load_drafter(checkpoint: Checkpoint, target: Model, settings: DrafterSettings) -> DraftNetwork | None:
    assert isinstance(target, Qwen35)
    network = load_dflash2(checkpoint, target, settings, _DFLASH, Training())
    return network or load_dflash(checkpoint, target, settings, _DFLASH) or load_mtp_file(checkpoint, target)


def load_built_in_drafter(checkpoint: Checkpoint, target: Model, settings: DrafterSettings) -> DraftNetwork | None:
    assert isinstance(target, Qwen35)
    return load_mtp(checkpoint, target, name="MTP head")
