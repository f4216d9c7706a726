"""The operations that forwards are written against. A back end gives each row the same bits whatever runs beside it.

Activations are float32 `[rows, ...]` and dense along their last axis; views with other strides are welcome. No
operation changes its inputs. A forward does all its arithmetic here or in its family's kernels, never in torch, so
that it can be recorded.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import groupby
from types import ModuleType
from typing import ClassVar, Literal, TypeVar

import torch
from torch import Tensor

from lanewise.core.kernels.exchange import Exchange, Peers, Pieces, Step
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.spill import Spill
from lanewise.core.state.cache_types import Types
from lanewise.core.state.kinds import Pool
from lanewise.core.weights.biases import Biased
from lanewise.core.weights.cuts import EVENLY, Shard
from lanewise.core.weights.formats import Blank, Stored
from lanewise.core.weights.matrices import Experts, Packed
from lanewise.core.weights.matrices import Matrix as Matrix
from lanewise.core.weights.quantise import narrowed

T = TypeVar("T")
Score = Literal["softmax", "sigmoid", "sqrt_softplus"]

EXPERT_ROWS = 64  # each expert's rows are padded to a multiple of this, so that no tile of weights holds two
LARGEST_LIMIT = 256.0  # of a clamp; beyond it, small products would fall among float16's subnormals


@dataclass(frozen=True, eq=False)
class Router:
    """A row takes the experts whose scores plus bias are highest: NaN before all, and ties to the lower id.

    Their weights are their scores, without the bias, brought to the sum `scale`, and then times any gains.

    With a table, an expert's key is how often the row's token lists it, and its score counts that many times. So each
    repeat leaves a rank to an expert that is not listed, which has no weight.
    """

    used: int
    score: Score = "softmax"  # of the logits
    bias: Tensor | None = None  # float32 [experts]; not with softmax
    scale: float = 1.0
    table: Tensor | None = None  # int32 [vocab, used]; not with softmax or a bias
    gains: Tensor | None = None  # float32 [experts]


@dataclass(frozen=True, eq=False)
class Routes:
    """Each row's experts, best first. Pair `row * used + rank` is one row with one of them."""

    experts: Tensor  # int32 [rows, used]; -1 in a row that is padding
    weights: Tensor  # float32 [rows, used]
    groups: tuple[Tensor, ...] = ()  # the pairs by expert, in a form that only their back end knows
    launches: int | None = None  # that their back end had made once they were written


@dataclass(frozen=True, eq=False)
class Operand:
    """Rows made ready for `matmul`, in a form that only their back end knows."""

    values: Tensor
    scales: Tensor | None = None
    launches: int | None = None  # that its back end had made once it was written
    fixed_scale: bool = False  # the scales do not follow from the values


@dataclass(frozen=True)
class Sharpening:
    """Far into a context, queries grow by the factor 1 + rate * log(1 + position // span)."""

    rate: float
    span: int


@dataclass(frozen=True, eq=False)
class Attention:
    """What happens to each query and key head before they meet: an RMS norm, if given, and then a rotation.

    With n frequencies, values i and i + n of a head turn by the float32 product position * frequencies[i].

    With `sections`, that position gains one of the row's three offsets, if the layout has them. The pairs take those
    in turn, each until it has had its section's count of pairs; any others take the first.
    """

    frequencies: Tensor  # float32 [n], 1 <= n <= head size / 2
    q_norm: Tensor | None = None  # float32 [head size]; both or neither
    k_norm: Tensor | None = None
    eps: float = 0.0
    causal: bool = True  # if not, every window is a chain, and a row sees all of it
    types: Types | None = None  # that keys and values are rounded to
    normed_values: bool = False  # each head of values has an RMS norm too, without a weight
    sharpening: Sharpening | None = None
    cap: float = 0.0  # a score s becomes cap * tanh(s / cap); 0 for none
    sinks: Tensor | None = None  # float32 [heads]: one more score in each head's softmax, which has no value
    sections: tuple[int, ...] = ()  # three counts of pairs, or none

    def for_cache(self, cache: Pool) -> "Attention":
        """The same with the types of the cache that it is used on, which the user may have chosen."""
        return self if cache.types is None else replace(self, types=cache.types)

    def unturned(self) -> "Attention":
        """The same without any position encoding. Turning by zero is exact, and needs no other kernel."""
        return replace(self, frequencies=torch.zeros_like(self.frequencies))


@dataclass(frozen=True, eq=False)
class DrawTables:
    """The sampling settings of the stream in each slot.

    A logit becomes a score in this order. If its token is in the prompt or the reply, it is divided by `repetition`
    if positive and multiplied if not. If the reply holds the token c > 0 times, it loses `presence + c * frequency`.
    It gains the bias, and is divided by the temperature. The drafts on a row's path count as part of its reply.

    At temperature 0 the highest score wins. Otherwise top-k, top-p (of the mass that top-k left) and min-p each keep
    the scores at or above a threshold, ties included, and the highest score plus `reference.noise` wins. Equal
    results go to the lower id.
    """

    seeds: Tensor  # int64 [slots]
    temperature: Tensor  # float32 [slots], as are the next five
    top_p: Tensor
    min_p: Tensor
    repetition: Tensor
    presence: Tensor
    frequency: Tensor
    top_k: Tensor  # int32 [slots]; 0 keeps all
    adjusted: Tensor  # int32 [slots]; if 0 there is no penalty or bias, and the next two are stale
    seen: Tensor  # int32 [slots, vocab]: twice the count in the reply, plus one if in the prompt
    bias: Tensor  # float32 [slots, vocab]


@dataclass(frozen=True, eq=False)
class Draws:
    """One value for each output row."""

    tokens: Tensor  # int32; -1 where a logit is NaN or +inf, or none is finite
    logprobs: Tensor  # float32: the token's logit minus the normaliser
    normalisers: Tensor  # float32: log(sum(exp(logits)))


def each_row(vector: Tensor, rows: int) -> Tensor:
    """A view [rows, width] of a contiguous vector. Unlike `expand`, it gives a lone row the stride of many."""
    return vector.as_strided((rows, len(vector)), (0, 1))


class Ops(ABC):
    """A back end. All that the core needs to know of its kind of device, it declares here."""

    kind: ClassVar[Literal["cpu", "gpu"]]  # the module that holds a package's own kernels for it
    compilers: ClassVar[tuple[str, ...]]  # the packages that compile its kernels
    has_card: ClassVar[bool]  # works beside the host: it can be capped, and copies fastest from pinned memory
    shares_scratch: ClassVar[bool]  # its recordings reuse each other's activations
    scorer_rows: ClassVar[int]  # in one step of the model that scores long prompts
    cache_type: ClassVar[torch.dtype]
    buckets: tuple[int, ...]  # rising row counts that are worth recording; a round is padded to the next one
    wide_buckets: tuple[int, ...] = ()  # further ones, for a target whose rounds would wait for the host's launches
    warm_rows: tuple[int, ...] = (1,)  # row counts that between them reach every variant of a kernel
    prompt_rows: int  # the most rows in a round
    mixed_rows: int  # the most prompt rows in a round that streams are decoding in
    draft_rows: int  # the most drafts in a round
    streams = 8  # the most that it serves well: beyond them, a round's time grows as fast as its tokens
    runtime_bytes = 0  # what the back end takes for itself, whatever the model
    attention_bytes = 0  # the most that attention takes for itself, while it runs
    in_host_memory = True  # the device has none of its own

    def __init__(self, device: torch.device) -> None:
        self.device, self.name, self.spill = device, str(device), Spill()
        self.exchange: Exchange | None = None  # with the other ranks, under tensor parallelism
        self._bits: int | None = None

    @classmethod
    @abstractmethod
    def on(cls, device: torch.device) -> "Ops":
        """The back end for a device that is known to work."""

    @property
    @abstractmethod
    def hardware(self) -> str:
        """The name of the processor or card. Where it and the build agree, so do the bits."""

    @property
    def hardware_in_use(self) -> str:
        """The same, with whatever else decides a speed."""
        return self.hardware

    def own_kernels(self, package: str) -> ModuleType:
        """A package's module for this back end. Only that one is imported, as Numba and Triton are slow to import."""
        return import_module(f"{package}.{self.kind}")

    def join(self, peers: Peers) -> None:
        """Become one of a model's ranks. Operations then gather wherever a rank's part of a matrix calls for it."""
        self.exchange = Exchange(peers, self._between_kernels)

    def _between_kernels(self, step: Step) -> None:
        """Run a step in torch after the kernels so far, as a part of any recording."""
        step()

    def wait(self) -> None:  # noqa: B027
        """Return once the device has done all that it was given."""

    def with_room(self, allocate: Callable[[], T]) -> T:
        """Allocate, moving weights to the host for as long as memory runs out and some can move."""
        return self.spill.with_room(allocate)

    @contextmanager
    def narrowing(self, bits: int | None) -> Iterator[None]:
        """Within this, matrices that are wider than 8 or 4 bits are quantised as they are packed."""
        outer, self._bits = self._bits, bits
        try:
            yield
        finally:
            self._bits = outer

    def padded(self, rows: int) -> int:
        """The rows that a round of so many really computes."""
        return next((bucket for bucket in self.buckets if bucket >= rows), rows)

    def pack(self, *projections: Stored) -> Matrix:
        """Stack projections on the device. Neighbours of one format and global scale share a launch."""
        ready = self._with_peaks(projections)
        parts = self.spill.with_room(lambda: self._parts(ready, self._stack))
        return Matrix(parts, tuple(stored.rows for stored in projections))

    def pack_experts(self, count: int, used: int, *projections: Stored) -> Experts:
        """The same, for projections that each hold the rows of one expert after another."""
        ready = self._with_peaks(projections, count)
        parts = self.spill.with_room(lambda: self._parts(ready, partial(self._stack_experts, count), count))
        experts = Experts(parts, tuple(stored.rows // count for stored in projections), count, used)
        if used < count:
            self.may_spill(experts, used / count)
        return experts

    def may_spill(self, weights: Matrix, traffic: float) -> None:
        """A row reads only this share of the weights, so they may move to the host. Their format's tables stay."""
        if not self.in_host_memory:
            planes = [tensor for part in weights.parts for tensor in part.tensors if tensor.ndim > 2]
            self.spill.offer(weights, planes, traffic)

    def cap(self, nbytes: int) -> None:  # noqa: B027
        """Take no more than this of a GPU's memory, all told."""

    def set_aside(self, nbytes: int) -> None:  # noqa: B027
        """Leave so much of the cap to a library that takes its memory past torch."""

    def _with_peaks(self, projections: Sequence[Stored], count: int = 1) -> Sequence[Stored]:
        """If any is a rank's part, all are moved to the device, and learn their peaks over all ranks."""
        if not (self.exchange and any(stored.shard for stored in projections)) or isinstance(projections[0], Blank):
            return projections
        moved = self.with_room(lambda: [replace(stored, data=stored.data.to(self.device)) for stored in projections])
        peaks = self.exchange.peers.largest(self.with_room(lambda: [self._peak(stored) for stored in moved]))
        return [
            replace(stored, shard=replace(stored.shard or Shard(stored.rows // count), peak=peak))
            for stored, peak in zip(moved, peaks, strict=True)
        ]

    def _peak(self, stored: Stored) -> float:
        """The largest value among these weights, if the back end scales them by it."""
        return 0.0

    def _parts(
        self, projections: Sequence[Stored], stack: Callable[[Stored, list[Tensor]], Packed], count: int = 1
    ) -> tuple[Packed, ...]:
        if isinstance(projections[0], Blank):
            return tuple(
                Packed(blank.format, blank.rows // count, blank.columns, (), shard=blank.shard) for blank in projections
            )
        if self._bits:
            projections = [narrowed(stored, self._bits, self.device) for stored in projections]
        parts = []
        for (form, scales), neighbours in groupby(projections, key=lambda stored: (stored.format, stored.scales)):
            group = list(neighbours)
            shard = Shard.of_stack([stored.shard for stored in group if stored.shard])
            packed = stack(Stored(form, group[0].data, shard=shard), [stored.data.to(self.device) for stored in group])
            parts.append(replace(packed.under(scales), shard=shard))
        return tuple(parts)

    def _stack(self, like: Stored, data: list[Tensor]) -> Packed:
        return self._pack(replace(like, data=torch.cat(data) if len(data) > 1 else data[0]))

    def _stack_experts(self, count: int, like: Stored, data: list[Tensor]) -> Packed:
        data = [torch.unflatten(stack, 0, (count, -1)) for stack in data]
        rows = sum(stack.shape[1] for stack in data)
        data.append(data[0].new_zeros(count, -rows % EXPERT_ROWS, data[0].shape[2]))
        return replace(self._pack(replace(like, data=torch.cat(data, 1).flatten(0, 1)), count), rows=rows)

    def matmul(self, x: Operand, weights: Matrix, residual: Tensor | None = None) -> Tensor:
        """x @ weights.T, plus the residual and any bias of theirs: [rows, weights.rows], or all ranks' if gathered."""
        x = self._whole_input(x, weights)
        if self.exchange and weights.gather and residual is not None:
            residual = EVENLY.take(residual, 1, self.exchange.rank)
        if isinstance(weights, Biased):
            biases = each_row(weights.bias, len(x.values))
            residual = biases if residual is None else self.add(residual, biases)
        return self._whole_product(self._product(x, weights, residual), weights)

    def _whole_input(self, x: Operand, weights: Matrix) -> Operand:
        """x with the other ranks' columns, if it is cut."""
        if not self.exchange:
            return x
        cut = weights.gather.inputs if weights.gather else None
        pieces = self.exchange.gather(x.values, cut, weights.columns) if cut else None
        return self._joined_operand(self.exchange, x, pieces)

    def _whole_product(self, product: Tensor, weights: Matrix) -> Tensor:
        if not (self.exchange and weights.gather):
            return product
        return self._joined(self.exchange, self.exchange.gather(product, EVENLY, weights.whole_rows), weights)

    def _joined_operand(self, exchange: Exchange, own: Operand, pieces: Pieces | None) -> Operand:
        """What a rank's matmul takes for its own operand, and for the pieces if that was gathered."""
        return Operand(exchange.join(pieces)) if pieces else own

    def _joined(self, exchange: Exchange, pieces: Pieces, weights: Matrix) -> Tensor:
        """The whole product with these weights."""
        return exchange.join(pieces)

    def _product(self, x: Operand, weights: Matrix, residual: Tensor | None) -> Tensor:
        out = self.empty(len(x.values), weights.rows)
        first = 0
        for part in weights.parts:
            columns = slice(first, first + part.rows)
            self._matmul(x, part, None if residual is None else residual[:, columns], out[:, columns])
            first += part.rows
        return out

    def expert_matmul(self, x: Operand, weights: Experts, routes: Routes) -> Tensor:
        """Each pair's product with its expert: [pairs, weights.rows]. x has a row for each row, or for each pair.

        A round reads each expert once for as many pairs as a tile holds. The pairs of padding are left unwritten.
        """
        x, out = self._whole_input(x, weights), self.empty(routes.experts.numel(), weights.rows)
        for part, columns in zip(weights.parts, out.split([part.rows for part in weights.parts], 1), strict=True):
            self._expert_matmul(x, part, routes, columns)
        return self._whole_product(out, weights)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        """The tokens' rows of a table that has one part: [rows, table.columns]."""
        if self.exchange and table.gather:
            return self.exchange.look_up(partial(self._embed, table), table.whole_rows, tokens)
        return self._embed(table, tokens)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Room for a kernel's output."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def compiling(self) -> AbstractContextManager[None]:
        """Within this, operations compile their kernels but need not run them."""
        return nullcontext()

    def recording_apart(self) -> AbstractContextManager[None]:
        """What is recorded within this shares no scratch with other recordings, and so overwrites none's result."""
        return nullcontext()

    def scratch_bytes(self, weights: Matrix, rows: int) -> int:
        """What a matmul of up to so many rows takes for itself, beyond its inputs and result."""
        return 0

    @abstractmethod
    def _pack(self, stored: Stored, experts: int = 1) -> Packed: ...

    @abstractmethod
    def _matmul(self, x: Operand, weights: Packed, residual: Tensor | None, out: Tensor) -> None: ...

    @abstractmethod
    def _expert_matmul(self, x: Operand, weights: Packed, routes: Routes, out: Tensor) -> None: ...

    @abstractmethod
    def route(self, logits: Tensor, router: Router, slots: Tensor, tokens: Tensor | None = None) -> Routes:
        """From logits [rows, experts]. A row whose slot is -1 is padding, and causes no expert to be read.

        Only a router with a table needs the rows' tokens.
        """

    @abstractmethod
    def combine(
        self,
        y: Tensor,
        routes: Routes,
        residual: Tensor,
        gated: tuple[Tensor, Tensor] | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        """The residual plus the weighted sum, in order of rank, of each row's pairs in y [pairs, width].

        `gated` adds a shared expert's output [rows, width] times the sigmoid of a logit [rows, 1]. Each pair first
        gains its expert's row of the contiguous `biases` [experts, width].
        """

    @abstractmethod
    def _embed(self, table: Matrix, tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """x[rows], for int32 rows."""

    @abstractmethod
    def operand(self, x: Tensor) -> Operand:
        """x [rows, width] as it is."""

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Operand:
        """x / sqrt(mean(x * x) + eps) * weight."""

    @abstractmethod
    def add_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None) -> Tensor:
        """The residual plus the norm of x, and that times any scale [1]."""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """x + y, both [rows, width]."""

    @abstractmethod
    def deflect(self, x: Tensor, direction: Tensor, scale: float) -> Tensor:
        """x - scale * direction * (direction . x), for each row of x."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap)."""

    @abstractmethod
    def geglu(self, gate: Tensor, up: Tensor) -> Operand:
        """gelu(gate) * up, with the GELU that tanh approximates."""

    @abstractmethod
    def swiglu(self, gate: Tensor, up: Tensor) -> Operand:
        """silu(gate) * up."""

    @abstractmethod
    def clamped_swiglu(self, gate: Tensor, up: Tensor, limit: float) -> Operand:
        """silu(min(gate, limit)) * clip(up, -limit, limit), for a limit up to LARGEST_LIMIT. A NaN stays one."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Operand:
        """x [rows, heads * size] times the sigmoid of gate [rows, heads, size]."""

    @abstractmethod
    def convolve(
        self, x: Operand, taps: Tensor, changes: Tensor, depths: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """The residual plus the sum over lags of (taps + changes) times the row so far back: [rows, width].

        Taps are contiguous [lags, width], and changes [rows, lags, groups], each for width / groups adjacent columns.
        Every window is a chain, and lags beyond a row's depth in it are left out.
        """

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention, cache: Pool, layout: Layout) -> Tensor:
        """Attention of each row over its stream's committed tokens, its ancestors and itself: [rows, heads * size].

        q is [rows, heads, size], and k and v are [rows, kv heads, size]; query head h reads kv head h // (heads / kv
        heads), at the scale size ** -0.5. Each row's keys, then its values, are written to its scratch entry. In a
        ring, a row sees only the last `span` positions, its own among them.
        """

    @abstractmethod
    def attend_again(self, q: Tensor, kv_heads: int, attention: Attention, cache: Pool, layout: Layout) -> Tensor:
        """The same for other queries, over the keys and values that this round has written to the cache already."""

    @abstractmethod
    def remember(self, k: Tensor, v: Tensor, attention: Attention, cache: Pool, layout: Layout) -> None:
        """Write keys and values to their scratch entries, just as `attend` does, and no more."""

    @abstractmethod
    def draw(self, logits: Tensor, tables: DrawTables, layout: Layout) -> Draws:
        """The token after each of the layout's output rows, from logits [outputs, vocab]."""

    @abstractmethod
    def move(self, data: Tensor, moves: Tensor) -> None:
        """Copy entries within data [layers, entries, width], in every layer.

        `moves` is int32: a count, then that many pairs of source and destination. No entry is written twice, or both
        read and written, but by a move onto itself.
        """

    @abstractmethod
    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Note the kernels that `work` launches. Returns its result, and a call that runs them again to refill it.

        `work` may really run meanwhile, more than once.
        """

    @abstractmethod
    def longest_round_s(self, rows: int, weight_bytes: int) -> float:
        """More than a round of so many rows should ever take."""

    @abstractmethod
    def loadable_bytes(self) -> int:
        """The most weights that are worth trying to load. Beyond that the system would kill the process."""

    @abstractmethod
    def free_bytes(self) -> int:
        """The device memory that can still be taken."""
