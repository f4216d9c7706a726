"""Qwen3.5 and Qwen3.6, dense or with mixtures of experts, and their vision tower."""

from lanewise.core.family import Family, Published
from lanewise.families.qwen35.chat import markup
from lanewise.families.qwen35.drafter import load_built_in_drafter, load_drafter
from lanewise.families.qwen35.loader import load
from lanewise.families.qwen35.shapes import SYNTHETIC
from lanewise.families.qwen35.tower import load_tower

FAMILY = Family(
    "qwen35",
    architectures=("qwen35", "qwen35moe"),
    model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    load=load,
    splits=True,
    markup=markup,
    synthetic=SYNTHETIC,
    published={
        "qwen3.5-27b": Published("unsloth/Qwen3.5-27B-GGUF/Qwen3.5-27B-Q4_K_M.gguf", "z-lab/Qwen3.5-27B-DFlash"),
        "qwen3.6-27b": Published("unsloth/Qwen3.6-27B-GGUF/Qwen3.6-27B-Q4_K_M.gguf", "z-lab/Qwen3.6-27B-DFlash"),
    },
    load_drafter=load_drafter,
    load_built_in_drafter=load_built_in_drafter,
    load_tower=load_tower,
)
