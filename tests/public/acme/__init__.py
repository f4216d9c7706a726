"""A family from outside, with a forward and a loader of its own, on the names that docs/compatibility.md promises."""

from acme.loader import load
from lanewise.core.family import Family

FAMILY = Family("acme", architectures=("acme",), model_types=("acme",), load=load)
