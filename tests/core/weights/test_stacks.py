"""A loader sees the same stacks of experts, however a file keeps them."""

import pytest
import torch
from safetensors.torch import save_file

from lanewise.core.errors import ModelError
from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.weights.blocks import decode
from lanewise.core.weights.loading import HF_NAMES, Dialect, Weights, hf_renamer, in_blocks
from lanewise.core.weights.safetensors_file import open_safetensors
from lanewise.core.weights.stacks import DOWNS, GATES, UPS

MODULE = "model.layers.0.mlp.experts"
GATE, UP, DOWN = torch.arange(3 * 96.0).view(3, 3, 4, 8)
STACKS = {GATES: GATE, UPS: UP, DOWNS: DOWN.view(3, 8, 4)}
FUSED = {"gate_up_proj": torch.cat([GATE, UP], 1), "down_proj": STACKS[DOWNS]}
ONE_BY_ONE = {
    f"{index}.{projection}_proj.weight": expert
    for projection, stack in zip(("gate", "up", "down"), STACKS.values(), strict=True)
    for index, expert in enumerate(stack)
}


def opened(folder, tensors):
    kept = {f"{MODULE}.{name}": values.clone() for name, values in tensors.items() if values is not None}
    save_file(kept, folder / "model.safetensors")
    shapes = in_blocks([{name: tuple(stack.shape) for name, stack in STACKS.items()}])
    dialect = Dialect(hf_renamer("model.", HF_NAMES))
    return Weights.open(open_safetensors(folder), CpuOps(), shapes, dialect).block(0)


@pytest.mark.parametrize("tensors", [FUSED, ONE_BY_ONE], ids=["fused", "one by one"])
def test_a_stack_holds_the_rows_of_one_expert_after_another(tmp_path, tensors):
    weights = opened(tmp_path, tensors)
    for name, stack in STACKS.items():
        assert torch.equal(decode(weights.stored(name)), stack.flatten(0, 1))


@pytest.mark.parametrize(
    ("tensors", "name", "values", "cause"),
    [
        (FUSED, "gate_up_proj", None, "is missing"),
        (FUSED, "down_proj", None, "is missing"),
        (FUSED, "gate_up_proj", torch.zeros(3, 4, 8), r"has the shape \[3, 4, 8\], but should have \[3, 8, 8\]"),
        (ONE_BY_ONE, "0.up_proj.weight", None, "is missing"),
        (ONE_BY_ONE, "2.down_proj.weight", torch.zeros(4, 8), r"has the shape \[4, 8\]"),
        (ONE_BY_ONE, "1.gate_proj.weight", GATE[1].half(), "has the type F16"),
        (ONE_BY_ONE, "3.gate_proj.weight", GATE[1], "cannot be used"),
    ],
)
def test_a_faulty_stack_is_refused_by_the_name_in_its_file(tmp_path, tensors, name, values, cause):
    with pytest.raises(ModelError, match=f"the tensor {MODULE}.{name} {cause}"):
        opened(tmp_path, tensors | {name: values})
