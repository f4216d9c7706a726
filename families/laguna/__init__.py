"""poolside's Laguna: XS.2, XS-2.1 and S-2.1."""

from lanewise.core.family import Family, Published
from lanewise.families.laguna.chat import CONVENTIONS, markup
from lanewise.families.laguna.drafter import load_drafter
from lanewise.families.laguna.loader import load
from lanewise.families.laguna.shapes import SYNTHETIC

FAMILY = Family(
    "laguna",
    architectures=("laguna",),
    model_types=("laguna",),
    load=load,
    splits=True,
    markup=markup,
    conventions=CONVENTIONS,
    synthetic=SYNTHETIC,
    published={"laguna-xs.2": Published("Lucebox/Laguna-XS.2-GGUF/laguna-xs2-Q4_K_M.gguf")},
    load_drafter=load_drafter,
)
