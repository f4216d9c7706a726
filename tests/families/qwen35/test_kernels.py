import pytest
import torch

from lanewise.core.state.kinds import Slot, Trail
from lanewise.core.weights.formats import F32, Stored
from lanewise.families.qwen35.kernels import kernels_for, reference
from lanewise.families.qwen35.kernels.interface import Delta
from tests.support.kernels import TOKENS, Rounds, by_sequence, randn, relative_error, tolerance


class DeltaNet:
    """Each token has its own projections."""

    def __init__(self, ops, key_heads, value_heads, size):
        channels = (2 * key_heads + value_heads) * size
        small = [randn(4, channels, seed=1), -(randn(value_heads, seed=2) - 2).exp(), 3 * randn(value_heads, seed=3)]
        self.delta = delta = Delta(key_heads, value_heads, size, *(tensor.to(ops.device) for tensor in small))
        self.table, self.sizes = randn(TOKENS, channels + 2 * value_heads), [channels, value_heads, value_heads]
        conv, trail, slot = Trail((0,), channels, 3), Trail((0,), delta.step_width), Slot((0,), value_heads * size**2)
        kernels = kernels_for(ops)

        def mix(tokens, pools, layout):
            inputs = self.table.to(ops.device)[tokens].split(self.sizes, 1)
            steps = kernels.delta_steps(*inputs, delta, pools[conv, 0], pools[trail, 0], layout)
            return kernels.delta_recur(steps, delta, pools[slot, 0], pools[trail, 0], layout)

        self.rounds = Rounds(ops, [conv, trail, slot], mix)


@pytest.mark.interpreter
def test_chunks_and_trees_follow_the_serial_recurrence(ops):
    net = DeltaNet(ops, 2, 4, 16)
    for tokens, rows in by_sequence(net.rounds.run([14, 5], seed=1, chunk=6, drafts=5)):
        expected = reference.delta_net(*net.table[list(tokens)].split(net.sizes, 1), net.delta)
        assert max(relative_error(result, expected[position]) for position, result in rows) < 1e-4


@pytest.mark.parametrize("shape", [(2, 6, 32), (1, 3, 128)])
def test_a_row_has_the_same_bits_in_any_chunk_tree_or_company(ops, shape):
    net = DeltaNet(ops, *shape)
    for tokens, rows in by_sequence(net.rounds.run([150, 60, 20], seed=2, chunk=20)):
        whole = net.rounds.whole(tokens)
        assert all(torch.equal(result, whole[position]) for position, result in rows)


@pytest.mark.interpreter
def test_the_gates_follow_their_references(ops):
    kernels, identity = kernels_for(ops), ops.pack(Stored(F32, torch.eye(1152).view(torch.uint8)))
    x, z, weight = randn(3, 1152), 2 * randn(3, 18, 128, seed=1), randn(128, seed=2)
    on_device = z.to(ops.device)
    normed = kernels.gated_norm(x.to(ops.device), on_device.flatten(1)[:, :1152], weight.to(ops.device), 0.1)
    expected = reference.gated_norm(x, z.flatten(1)[:, :1152], weight, 0.1)
    assert relative_error(ops.matmul(normed, identity), expected) < tolerance(ops)
    gated = kernels.sigmoid_gate(x.to(ops.device), on_device[:, 1::2])
    assert relative_error(ops.matmul(gated, identity), reference.sigmoid_gate(x, z[:, 1::2])) < tolerance(ops)
