"""Attention on streams longer than the contract's own."""

from dataclasses import dataclass

import pytest

from lanewise.core.contract import gates
from lanewise.core.contract.rigs import rig_for
from lanewise.core.contract.shared import Attend


@dataclass(frozen=True)
class Long(Attend):
    tokens: int = 0
    chunk: int = 0

    def lengths(self, rig):
        return self.tokens, 9

    def ways(self, rig):
        return self.tokens, self.chunk


@pytest.mark.interpreter
@pytest.mark.parametrize("window", [0, 100])
def test_chunks_and_trees_follow_the_reference_across_tiles_and_segments(device, window):
    gates.bound(rig_for(device), Long(1, 1, 32, window=window, tokens=280, chunk=150))


@pytest.mark.parametrize("window", [0, 70])
def test_a_large_group_of_heads_keeps_the_bits(device, window):
    gates.rows(rig_for(device), Long(10, 1, 128, window=window, tokens=600, chunk=90))


@pytest.mark.gpu
def test_segments_that_have_grown_keep_the_bits(device):
    gates.rows(rig_for(device), Long(2, 1, 64, tokens=17_000, chunk=400))
    gates.bound(rig_for(device), Long(2, 1, 64, tokens=9000, chunk=400))
