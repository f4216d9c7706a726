"""How a family hands its models to the generic suite: as `MODELS`, in tests/families/<name>/models.py."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pytest
from safetensors.torch import load_file
from torch import Tensor

from lanewise.core.family import Family, families

FOLDER = Path(__file__).resolve().parents[1] / "families"

Maker = Callable[..., Path]  # (folder, *, gguf=False, quant="BF16", **config), as `make_tiny` writes a model
Reference = Callable[[Path, Sequence[int]], Tensor]  # from a tiny model and tokens to float32 logits [tokens, vocab]
Variants = Mapping[str, Mapping[str, Any]]  # changes to the tiny model, by name


@dataclass(frozen=True)
class Models:
    tiny: Maker
    reference: Reference | None = None  # an independent implementation; the suite fails without one
    variants: Variants = field(default_factory=dict)  # compared with the reference on the CPU
    state_variants: Variants = field(default_factory=dict)  # other kinds of state or block: get the equalities too
    gpu_variants: Variants = field(default_factory=dict)  # compared with transformers on a GPU
    real: Mapping[str, Maker] = field(default_factory=dict)  # published models: fidelity and equalities on a GPU
    synthetic: Sequence[str] = ()  # get the equalities on a GPU
    safetensors: bool = True  # whether the family reads them; if not, its makers always write a GGUF

    def makers(self, *variants: Variants) -> dict[str, Maker]:
        """Of the tiny model, and of these variants."""
        changed = {name: partial(self.tiny, **changes) for some in variants for name, changes in some.items()}
        return {"tiny": self.tiny} | changed


def stored_logits(file: Path) -> Reference:
    """A reference that another implementation left in a safetensors file, for a family that transformers lacks.

    The file has `tokens`, and logits under the suite's name for each model, such as `tiny-gguf` or `tiny-Q8_0`.
    """

    def reference(model: Path, tokens: Sequence[int]) -> Tensor:
        stored = load_file(file)
        assert stored["tokens"].tolist() == list(tokens), f"{file} holds the logits of other tokens"
        return stored[model.stem if model.is_file() else model.name]

    return reference


def models_of(family: Family) -> Models | None:
    if not (FOLDER / family.name / "models.py").exists():
        return None
    return getattr(importlib.import_module(f"tests.families.{family.name}.models"), "MODELS", None)


def cases(choose: Callable[[Models], Mapping[str, object]], *marks: pytest.MarkDecorator) -> list[Any]:
    """A parameter for each value chosen from each family's models, marked as that family's."""
    return [
        pytest.param(value, id=f"{family.name}-{name}", marks=[pytest.mark.family(family.name), *marks])
        for family in families()
        if (models := models_of(family))
        for name, value in choose(models).items()
    ]
