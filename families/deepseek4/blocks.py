"""A block's weights. Matrices that read the same input are stacked."""

from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.ops import Matrix, Router
from lanewise.core.state.kinds import Pages, Ring, Trail
from lanewise.core.weights.matrices import Experts
from lanewise.families.deepseek4.kernels.interface import Attending, Compressor, Head, Mixing


@dataclass(frozen=True, eq=False)
class Mixer:
    """Stands between the lanes and one part of the model."""

    fn: Matrix
    mixing: Mixing
    norm: Tensor  # of the part's input


@dataclass(frozen=True, eq=False)
class Compression:
    compressor: Compressor
    pending: Trail  # the values and gates that a block may yet pool
    pages: Pages


@dataclass(frozen=True, eq=False)
class Indexer:
    keys: Compression
    query: Head
    count: int


@dataclass(frozen=True, eq=False)
class Attention:
    inputs: Matrix  # attn_q_a, attn_kv; then each compressor's kv and gate as one; then indexer.proj
    q_a_norm: Tensor
    queries: Matrix  # attn_q_b, then the indexer's
    query: Head
    attending: Attending
    window: Ring
    compression: Compression | None
    indexer: Indexer | None
    output_a: Experts  # one for each group of heads; every row uses them all
    output_b: Matrix


@dataclass(frozen=True, eq=False)
class Mixture:
    logits: Matrix
    router: Router
    gate_up: Experts
    down: Experts
    limit: float
    shared_gate_up: Matrix
    shared_down: Matrix
    shared_limit: float


@dataclass(frozen=True, eq=False)
class Block:
    hc_attn: Mixer
    attention: Attention
    hc_ffn: Mixer
    mixture: Mixture
