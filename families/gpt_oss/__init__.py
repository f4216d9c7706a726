"""OpenAI's gpt-oss: routed experts with biases, attention with sinks, and replies in Harmony's channels."""

from lanewise.core.family import Family
from lanewise.core.text.channels import HARMONY
from lanewise.families.gpt_oss.loader import load
from lanewise.families.gpt_oss.shapes import SYNTHETIC

FAMILY = Family(
    "gpt_oss",
    architectures=("gpt-oss",),
    model_types=("gpt_oss",),
    load=load,
    splits=True,
    markup=lambda template: HARMONY,
    synthetic=SYNTHETIC,
)
