"""Qwen3, dense."""

from lanewise.core.family import Family
from lanewise.families.qwen3.chat import markup
from lanewise.families.qwen3.loader import load
from lanewise.families.qwen3.shapes import SYNTHETIC

FAMILY = Family(
    "qwen3",
    architectures=("qwen3",),
    model_types=("qwen3",),
    load=load,
    markup=markup,
    synthetic=SYNTHETIC,
    scores=True,
)
