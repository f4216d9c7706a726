"""Hugging Face's SmolLM3."""

from lanewise.core.family import Family
from lanewise.families.smollm3.chat import markup
from lanewise.families.smollm3.loader import load

FAMILY = Family("smollm3", architectures=("smollm3",), model_types=("smollm3",), load=load, markup=markup, scores=True)
