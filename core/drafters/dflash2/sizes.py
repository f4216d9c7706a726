"""A DFlash2's sizes, which come from its tensors as a DFlash's do."""

from collections.abc import Mapping
from dataclasses import dataclass

from lanewise.core.drafters.dflash import sizes as dflash
from lanewise.core.weights.checkpoint import Checkpoint, Shape, TensorInfo
from lanewise.core.weights.formats import BF16, F32
from lanewise.core.weights.loading import Dialect, in_blocks
from lanewise.core.weights.synthetic import Blueprint

SELECTOR = "selector_hidden.weight"
PREDECESSORS, SUCCESSORS = "selector_predecessor.weight", "selector_successor.weight"
SUBLAYERS = ("attn", "ffn")


@dataclass(frozen=True)
class Sizes:
    stack: dflash.Sizes
    lags: int  # of a convolution
    groups: int  # of columns, whose taps a row changes together
    rank: int  # of the selector
    vocab: int

    @classmethod
    def of(cls, checkpoint: Checkpoint, dialect: Dialect) -> "Sizes":
        stack = dflash.Sizes.of(checkpoint, dialect)
        names = "blk.0.attn_conv_base", "blk.0.attn_conv_proj.weight", SELECTOR, PREDECESSORS
        taps, changes, rank, vocab = (max(checkpoint.info(dialect.rename(name)).rows, 1) for name in names)
        lags = max(taps // 2, 1)
        groups = max(changes // (2 * lags), 1)
        if stack.width % groups:
            raise checkpoint.error(f"its convolutions cannot cut {stack.width} columns into {groups} groups")
        return cls(stack, lags, groups, rank, vocab)

    def shapes(self) -> dict[str, Shape]:
        width, book = self.stack.width, (self.vocab, self.rank)
        block: dict[str, Shape] = {f"{name}_conv_base": (2, self.lags, width) for name in SUBLAYERS}
        block |= {f"{name}_conv_proj.weight": (2 * self.lags * self.groups, width) for name in SUBLAYERS}
        selector: dict[str, Shape] = {SELECTOR: (self.rank, width), PREDECESSORS: book, SUCCESSORS: book}
        return self.stack.shapes() | selector | in_blocks([block] * self.stack.layers)

    def blueprint(self, settings: Mapping[str, object]) -> Blueprint:
        """A BF16 file as llama.cpp writes it. Its family's defaults fill in what the settings leave out."""
        tensors = {name: TensorInfo(BF16 if len(shape) == 2 else F32, shape) for name, shape in self.shapes().items()}
        constants = {name: 1 / self.lags if "conv" in name else 1.0 for name in tensors if tensors[name].format == F32}
        return Blueprint("dflash", settings, tensors, constants)
