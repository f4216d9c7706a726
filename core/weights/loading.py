"""What loaders share. A loader is written for a GGUF's names; a dialect says how a checkpoint departs from them."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from math import prod

import torch
from torch import Tensor

from lanewise.core.errors import stop_if_abandoned
from lanewise.core.weights.blocks import decode
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.cuts import ALIGNMENT, EVENLY, NO_CUTS, Cut, Cuts, Gather, Shard
from lanewise.core.weights.formats import F32, Blank, Stored
from lanewise.core.weights.matrices import Experts, Matrix, Packer
from lanewise.core.weights.stacks import HF_STACK_NAMES, locate
from lanewise.core.weights.unimplemented import refuse_unimplemented

Fix = Callable[[Stored], Stored]

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
HF_OUTPUT = "lm_head.weight"

# The names that most families have in common, without the model's or the block's prefix.
HF_NAMES = {
    EMBEDDING: "embed_tokens.weight",
    "output_norm.weight": "norm.weight",
    "attn_norm.weight": "input_layernorm.weight",
    "attn_q.weight": "self_attn.q_proj.weight",
    "attn_k.weight": "self_attn.k_proj.weight",
    "attn_v.weight": "self_attn.v_proj.weight",
    "attn_q_norm.weight": "self_attn.q_norm.weight",
    "attn_k_norm.weight": "self_attn.k_norm.weight",
    "attn_output.weight": "self_attn.o_proj.weight",
    "ffn_norm.weight": "post_attention_layernorm.weight",
    "ffn_gate.weight": "mlp.gate_proj.weight",
    "ffn_up.weight": "mlp.up_proj.weight",
    "ffn_down.weight": "mlp.down_proj.weight",
    "ffn_gate_inp.weight": "mlp.gate.weight",
    **HF_STACK_NAMES,
    "ffn_gate_shexp.weight": "mlp.shared_expert.gate_proj.weight",
    "ffn_up_shexp.weight": "mlp.shared_expert.up_proj.weight",
    "ffn_down_shexp.weight": "mlp.shared_expert.down_proj.weight",
}

_BLOCK = re.compile(r"^blk\.(\d+)\.")


@dataclass(frozen=True)
class Dialect:
    rename: Callable[[str], str] = str
    fixes: Mapping[str, Fix] = field(default_factory=dict)  # by role; each gives the layout that the forward wants
    ignored: tuple[str, ...] = ()  # glob patterns of tensors that the forward has no use for
    own_settings: bool = True  # if not, the target's hold, and those that the file repeats are not read


@dataclass(frozen=True, eq=False)
class Weights:
    """A checkpoint's tensors on their way to a back end."""

    checkpoint: Checkpoint
    ops: Packer
    shapes: Mapping[str, Shape]
    dialect: Dialect
    prefix: str = ""
    cuts: Cuts = field(default_factory=dict, kw_only=True)

    @classmethod
    def open(
        cls,
        checkpoint: Checkpoint,
        ops: Packer,
        shapes: Mapping[str, Shape],
        dialect: Dialect,
        cuts: Cuts = NO_CUTS,
    ) -> "Weights":
        """Refuses a checkpoint that does not hold exactly these tensors, before any of it is read.

        It also refuses one with a setting that would change the arithmetic, unless the loader has read that by now.
        `cuts` say how the blocks' tensors are dealt to the ranks of tensor parallelism. Both tables are dealt evenly.
        """
        refuse_unimplemented(checkpoint, dialect.own_settings)
        places = [locate(checkpoint, dialect.rename, name, shape) for name, shape in shapes.items()]
        expected = {name for place in places for name in place.names}
        for name in checkpoint.tensors:
            if name not in expected and not any(fnmatchcase(name, pattern) for pattern in dialect.ignored):
                cause = "biases are not supported" if name.endswith(".bias") else "its role is unknown"
                raise checkpoint.error(f"the tensor {name} cannot be used: {cause}")
        for place in places:
            place.check(checkpoint)
        return cls(checkpoint, ops, shapes, dialect, cuts={EMBEDDING: Gather(), OUTPUT: Gather(), **cuts})

    def block(self, index: int) -> "Weights":
        return replace(self, prefix=f"blk.{index}.")

    def matrix(self, *names: str) -> Matrix:
        """Projections of the same input, stacked."""
        return self.ops.pack(*map(self.stored, names))

    def experts(self, used: int, *names: str) -> Experts:
        """The same for tensors [experts, rows, columns], of which each row of a round uses so many."""
        return self.ops.pack_experts(self.shapes[self.prefix + names[0]][0], used, *map(self.stored, names))

    def floats(self, name: str) -> Tensor:
        """A small tensor, as contiguous float32 on the device. A vector's or a bias's rows are its last axis."""
        stored, shape = self._read(name), self.shapes[self.prefix + name]
        axis = -1 if len(shape) == 1 or name.endswith(".bias") else -2

        def place() -> Tensor:
            own = self._own(name, decode(stored).view(shape), axis)
            return own.to(self.ops.device, copy=True, memory_format=torch.contiguous_format)

        return self.ops.with_room(place)

    def embedding_and_output(self) -> tuple[Matrix, Matrix]:
        embedding = self._table(EMBEDDING)
        if OUTPUT not in self.shapes:
            return embedding, embedding
        self.ops.may_spill(embedding, traffic=0)
        return embedding, self._table(OUTPUT)

    def stored(self, name: str) -> Stored:
        """A matrix in its file's format, or a rank's rows of it."""
        if not (self.checkpoint.rank and (cut := self.cuts.get(name))):
            return self._read(name)
        whole, own = self.shapes[self.prefix + name][-2], self.rows(name)
        padding = (whole - own) % ALIGNMENT if isinstance(cut, Cut) and cut.padded else 0

        def take(rows: Tensor) -> Tensor:
            taken = self._own(name, rows, -2)
            return torch.nn.functional.pad(taken, (0, 0, 0, padding)) if padding else taken

        return replace(self._read(name, take), shard=Shard(whole, cut if isinstance(cut, Gather) else None))

    def rows(self, name: str) -> int:
        """The rows of a matrix, or of each expert, that are read: all, or a rank's, without any padding."""
        return len(self._own(name, torch.empty(self.shapes[self.prefix + name][-2], 0), 0))

    def _own(self, name: str, x: Tensor, axis: int) -> Tensor:
        if not ((rank := self.checkpoint.rank) and (cut := self.cuts.get(name))):
            return x
        return (cut if isinstance(cut, Cut) else EVENLY).take(x, axis, rank)

    def _read(self, name: str, take: Callable[[Tensor], Tensor] = lambda rows: rows) -> Stored:
        """The rows that `take` picks of each expert's. A fix needs them all, so it comes first."""
        stop_if_abandoned()
        full_name = self.prefix + name
        shape, fix = self.shapes[full_name], self.dialect.fixes.get(name)
        stack = shape[:-1] or (1,)
        if not self._holds(full_name):
            return Blank.of(prod(take(torch.empty(*stack, 0)).shape[:-1]), shape[-1])
        place = locate(self.checkpoint, self.dialect.rename, full_name, shape)

        def read() -> Stored:
            if not fix:
                return place.read(self.checkpoint, take)
            fixed = fix(place.read(self.checkpoint))
            return replace(fixed, data=take(fixed.data.unflatten(0, stack)).flatten(0, -2))

        return self.ops.with_room(read)

    def _table(self, name: str) -> Matrix:
        tables = share.tables if (share := self.checkpoint.share) and self._holds(name) else {}
        return tables.get(name) or tables.setdefault(name, self.matrix(name))

    def _holds(self, full_name: str) -> bool:
        if (share := self.checkpoint.share) is None:
            return True
        if (block := block_of(full_name)) is not None:
            return block in share.layers
        if full_name == EMBEDDING:
            return share.embedding or (share.head and OUTPUT not in self.shapes)
        return share.head or full_name != OUTPUT


def role(name: str) -> str:
    """A tensor's name without its block."""
    return _BLOCK.sub("", name)


def block_of(name: str) -> int | None:
    block = _BLOCK.match(name)
    return int(block[1]) if block else None


def in_blocks(blocks: Iterable[Mapping[str, Shape]]) -> dict[str, Shape]:
    """The shapes of each block in turn, under their full names."""
    return {f"blk.{index}.{name}": shape for index, block in enumerate(blocks) for name, shape in block.items()}


def hf_renamer(prefix: str, names: Mapping[str, str]) -> Callable[[str], str]:
    """From a GGUF's names to those of transformers, whose decoder lies under `prefix`."""

    def rename(name: str) -> str:
        if name == OUTPUT:
            return HF_OUTPUT
        block = block_of(name)
        return prefix + ("" if block is None else f"layers.{block}.") + names[role(name)]

    return rename


def unpermuted(head_size: int) -> dict[str, Fix]:
    """The fixes for Q and K as llama.cpp converts a Llama's.

    It puts the two rows that turn together side by side; the forward wants half a head between them.
    """

    def fix(stored: Stored) -> Stored:
        pairs = stored.data.view(-1, head_size // 2, 2, stored.data.shape[1])
        return Stored(stored.format, pairs.transpose(1, 2).flatten(0, 2), stored.scale)

    return {"attn_q.weight": fix, "attn_k.weight": fix}


def on_values(change: Callable[[Tensor], Tensor]) -> Fix:
    """A fix that computes in float32."""
    return lambda stored: Stored(F32, change(decode(stored)).contiguous().view(torch.uint8))
