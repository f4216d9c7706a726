"""DeepSeek-V4-Flash, with its DSpark drafter."""

from lanewise.core.family import Family
from lanewise.families.deepseek4.chat import CONVENTIONS, markup
from lanewise.families.deepseek4.dspark import load_dspark
from lanewise.families.deepseek4.loader import load, load_rounded
from lanewise.families.deepseek4.shapes import SYNTHETIC

FAMILY = Family(
    "deepseek4",
    architectures=("deepseek4",),
    model_types=("deepseek_v4",),
    load=load,
    splits=True,
    load_rounded=load_rounded,
    markup=markup,
    conventions=CONVENTIONS,
    synthetic=SYNTHETIC,
    load_drafter=load_dspark,
    load_built_in_drafter=load_dspark,
)
