"""A DFlash's sizes. They come from its tensors, since many files have no settings and some have wrong ones."""

from dataclasses import dataclass
from itertools import count

from lanewise.core.drafters.dflash.dialects import FC, HIDDEN_NORM
from lanewise.core.weights.checkpoint import Checkpoint, Shape, TensorInfo
from lanewise.core.weights.loading import Dialect, in_blocks

_HEAD_STEP = 16  # attention kernels read heads in pieces of this size


@dataclass(frozen=True)
class Sizes:
    width: int
    layers: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    taps: int

    @classmethod
    def of(cls, checkpoint: Checkpoint, dialect: Dialect) -> "Sizes":
        def info(name: str) -> TensorInfo:
            found = checkpoint.info(dialect.rename(name))
            if not found.rows * found.columns:
                raise checkpoint.error(f"the tensor {dialect.rename(name)} is empty")
            return found

        fc, head_size = info(FC), info("blk.0.attn_q_norm.weight").columns
        heads, kv_heads = (info(f"blk.0.attn_{part}.weight").rows // head_size for part in "qk")
        if head_size % _HEAD_STEP:
            raise checkpoint.error(f"heads of {head_size} are not supported, only multiples of {_HEAD_STEP}")
        if not 0 < kv_heads <= heads or heads % kv_heads:
            raise checkpoint.error(f"{heads} query heads cannot share {kv_heads} key heads evenly")
        return cls(
            width=fc.rows,
            layers=next(n for n in count(1) if dialect.rename(f"blk.{n}.attn_q.weight") not in checkpoint.tensors),
            ffn_width=info("blk.0.ffn_up.weight").rows,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            taps=max(fc.columns // fc.rows, 1),
        )

    @property
    def cache_width(self) -> int:
        """A token's keys and values in one layer."""
        return 2 * self.kv_heads * self.head_size

    def shapes(self) -> dict[str, Shape]:
        width, queries, keys = self.width, self.heads * self.head_size, self.kv_heads * self.head_size
        outer: dict[str, Shape] = {
            FC: (width, self.taps * width),
            HIDDEN_NORM: (width,),
            "output_norm.weight": (width,),
        }
        block: dict[str, Shape] = {
            "attn_norm.weight": (width,),
            "attn_q.weight": (queries, width),
            "attn_k.weight": (keys, width),
            "attn_v.weight": (keys, width),
            "attn_q_norm.weight": (self.head_size,),
            "attn_k_norm.weight": (self.head_size,),
            "attn_output.weight": (width, queries),
            "ffn_norm.weight": (width,),
            "ffn_gate.weight": (self.ffn_width, width),
            "ffn_up.weight": (self.ffn_width, width),
            "ffn_down.weight": (width, self.ffn_width),
        }
        return outer | in_blocks([block] * self.layers)
