"""ricursiveAI's Ripple."""

from lanewise.core.family import Family, Published
from lanewise.families.ricursive.chat import CONVENTIONS, markup
from lanewise.families.ricursive.drafter import load_drafter
from lanewise.families.ricursive.loader import load
from lanewise.families.ricursive.shapes import SYNTHETIC

FAMILY = Family(
    "ricursive",
    architectures=("ricursive",),
    model_types=("ricursive",),
    load=load,
    splits=True,
    markup=markup,
    conventions=CONVENTIONS,
    synthetic=SYNTHETIC,
    published={
        "ripple-65b": Published("ricursiveAI/Ripple-65B-Preview-NVFP4", "ricursiveAI/Ripple-65B-Preview-DFlash2"),
    },
    load_drafter=load_drafter,
)
