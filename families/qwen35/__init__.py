"""Qwen3.5 and Qwen3.6, dense or with mixtures of experts, and text only."""

from lanewise.core.family import Family
from lanewise.families.qwen35.chat import markup
from lanewise.families.qwen35.drafter import load_built_in_drafter, load_drafter
from lanewise.families.qwen35.loader import load
from lanewise.families.qwen35.shapes import SYNTHETIC

FAMILY = Family(
    "qwen35",
    architectures=("qwen35", "qwen35moe"),
    model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    load=load,
    markup=markup,
    synthetic=SYNTHETIC,
    load_drafter=load_drafter,
    load_built_in_drafter=load_built_in_drafter,
)
