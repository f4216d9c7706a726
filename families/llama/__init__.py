"""Llama, and the models that share its layout: SmolLM2, Mistral and many more."""

from lanewise.core.family import Family
from lanewise.families.llama.chat import markup
from lanewise.families.llama.loader import load

FAMILY = Family(
    "llama", architectures=("llama",), model_types=("llama", "mistral"), load=load, markup=markup, scores=True
)
