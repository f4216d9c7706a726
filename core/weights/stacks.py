"""Where a checkpoint keeps a stack [experts, rows, columns]: whole, an expert to a tensor, or fused with another."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.formats import Stored

GATES, UPS, DOWNS = "ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"
FUSED = "ffn_gate_up_exps.weight"  # each expert's gate rows, then its up rows

HF_STACK_NAMES = {
    GATES: "mlp.experts.gate_proj",
    UPS: "mlp.experts.up_proj",
    DOWNS: "mlp.experts.down_proj",
    FUSED: "mlp.experts.gate_up_proj",
}


@dataclass(frozen=True)
class Place:
    """The tensors of a checkpoint that hold, one after another, what a loader knows as a single tensor."""

    names: tuple[str, ...]
    shape: Shape  # of each
    half: int | None = None  # of every expert's rows, if the other half is another projection

    def check(self, checkpoint: Checkpoint) -> None:
        first = checkpoint.info(self.names[0]).format
        for name in self.names:
            if (form := checkpoint.check(name, *self.shape).format) != first:
                raise checkpoint.error(f"the tensor {name} has the type {form.name}, but {self.names[0]} {first.name}")

    def read(self, checkpoint: Checkpoint, take: Callable[[Tensor], Tensor] = lambda rows: rows) -> Stored:
        """`take` picks among each expert's rows [..., rows, bytes]. Those that it leaves are not copied."""
        parts = [checkpoint.matrix(name, *self.shape) for name in self.names]
        scales = [scale for part in parts for scale in part.scales]
        stacks = [part.data.unflatten(0, self.shape[:-1] or (1,)) for part in parts]
        if self.half is not None:
            stacks = [stack.chunk(2, 1)[self.half] for stack in stacks]
        rows = [take(stack).flatten(0, -2) for stack in stacks]
        data = torch.cat(rows) if len(rows) > 1 else rows[0]
        return Stored(parts[0].format, data, torch.tensor(scales) if len(set(scales)) > 1 else scales[0])


def locate(checkpoint: Checkpoint, rename: Callable[[str], str], name: str, shape: Shape) -> Place:
    """Where to look for the tensor that a GGUF calls `name`. A tensor that is no stack lies whole."""
    whole = Place((rename(name),), shape)
    stack = next((stack for stack in (GATES, UPS, DOWNS) if name.endswith(stack)), None)
    if stack is None or whole.names[0] in checkpoint.tensors:
        return whole

    count, rows, columns = shape
    if checkpoint.dialect == "hf" or not whole.names[0].endswith(".weight"):
        module, _, projection = rename(name).rpartition(".")
        experts = range(min(count, len(checkpoint.tensors) + 1))  # a damaged config may claim billions
        names = tuple(f"{module}.{expert}.{projection}.weight" for expert in experts)
        if any(own in checkpoint.tensors for own in names):
            return Place(names, (rows, columns))
    fused = rename(name.replace(stack, FUSED))
    if stack != DOWNS and (checkpoint.dialect == "hf" or fused in checkpoint.tensors):
        return Place((fused,), (count, 2 * rows, columns), half=int(stack == UPS))
    return whole
