"""Laguna's DFlash: a few of the target's own kind of dense layer, which guess a block of tokens at once."""

from lanewise.families.laguna.drafter.loader import load_drafter

__all__ = ["load_drafter"]
