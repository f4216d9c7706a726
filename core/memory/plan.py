"""Decides at start-up how memory is spent, so that nothing can run out of it later."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from lanewise.core.errors import SetupError
from lanewise.core.kernels.ops import Ops
from lanewise.core.state.limits import Limits

DEPTH = 31
_SCORED_ROWS = 64
_KEPT_CONTEXTS = 4
_LEAST_STREAMS = 8
_STREAMS_SHARE = 0.15  # of the memory that one full context leaves, for the state of streams beyond those
_CONTEXT_STEP = 256  # a context that is chosen or suggested is a multiple of this, unless it is the model's own
_AGENT_CONTEXT = 32768  # a coding agent's first request alone can have 20,000 tokens
_SHARED_SHARE = 0.8  # of the host's free memory that a chosen context may take; snapshots and the server need the rest
_LEAST_CACHE_TOKENS = 65536  # that a small model's streams share, where they fit
_CACHE_TO_WEIGHTS = 4  # beyond that and one context, a cache that nobody sized is at most so many times the weights
# Ever slower and smaller: the most rows in a round, and in a recorded one. Every bucket must fit in a round.
_THRIFT = ((2048, 128), (1024, 128), (512, 128), (256, 128), (256, 64), (256, 16))


@dataclass(frozen=True)
class Memory:
    """Bytes of state and of workspace. Networks take turns, so a sum of two has the larger of their passing bytes."""

    state_bytes: int
    held_bytes: int  # workspace that is kept while another network runs, as recordings are
    passing_bytes: int = 0  # workspace that a round gives back as it ends

    @property
    def workspace_bytes(self) -> int:
        """An upper bound on what rounds take."""
        return self.held_bytes + self.passing_bytes

    @property
    def nbytes(self) -> int:
        return self.state_bytes + self.workspace_bytes

    def __add__(self, other: "Memory") -> "Memory":
        passing = max(self.passing_bytes, other.passing_bytes)
        return Memory(self.state_bytes + other.state_bytes, self.held_bytes + other.held_bytes, passing)


@dataclass(frozen=True)
class Capacity:
    """Memory that a plan has to stay within."""

    name: str
    demand: Callable[[Limits], Memory]
    free_bytes: int
    shared: bool = False  # with every other program on the machine
    table_bytes: int = 0  # more, if tables move to the host
    expert_bytes: int = 0  # and if experts do
    spilling: bool = False  # some experts have moved already

    @property
    def most_bytes(self) -> int:
        return self.free_bytes + self.table_bytes + self.expert_bytes

    @property
    def share(self) -> float:
        """The part of it that a context may take, if the user did not ask for one."""
        return _SHARED_SHARE if self.shared else 1


def limits_for(
    backends: Collection[Ops], streams: int, context: int, stream_drafts: int, thrift: tuple[int, int] | None = None
) -> Limits:
    """Limits that suit all these back ends, under which every stream can hold a full context."""
    drafts = min(streams * stream_drafts, *(ops.draft_rows for ops in backends))
    rows, mixed = min(ops.prompt_rows for ops in backends), min(ops.mixed_rows for ops in backends)
    recorded = Limits.recorded
    if thrift:
        rows, mixed = min(rows, thrift[0]), min(mixed, thrift[0] // 4)
        recorded = min(thrift[1], max(ops.padded(streams + drafts) for ops in backends))
    rows = max(rows, streams + drafts + mixed)
    outputs = max(streams + drafts + _SCORED_ROWS, *(min(ops.buckets[-1], recorded) for ops in backends))
    return Limits(streams, context, streams * context, rows, drafts, min(DEPTH, drafts), outputs, mixed, recorded)


def choose_streams(backends: Collection[Ops], capacities: Sequence[Capacity], context: int, stream_drafts: int) -> int:
    """As many streams as the devices serve well, if their own state takes little from the cache and the context."""

    def demand(capacity: Capacity, streams: int) -> int:
        return capacity.demand(
            replace(limits_for(backends, streams, context, stream_drafts), cache_tokens=context)
        ).nbytes

    def affordable(streams: int) -> bool:
        return all(
            demand(each, streams) - demand(each, _LEAST_STREAMS) <= _STREAMS_SHARE * (each.free_bytes - demand(each, 1))
            for each in capacities
        )

    most = min(ops.streams for ops in backends)
    return _largest(range(_LEAST_STREAMS, most + 1, _LEAST_STREAMS), affordable) or _LEAST_STREAMS


def choose_context(
    backends: Collection[Ops], capacities: Sequence[Capacity], streams: int, most: int, stream_drafts: int
) -> int:
    """The longest context up to `most` that fits at full speed. Speed is given up only for what an agent needs."""

    def longest(most: int, thrift: tuple[int, int] | None, budget: Callable[[Capacity], int]) -> int:
        def fits(context: int) -> bool:
            limits = replace(limits_for(backends, streams, context, stream_drafts, thrift), cache_tokens=context)
            return all(capacity.demand(limits).nbytes <= budget(capacity) * capacity.share for capacity in capacities)

        return most if fits(most) else _largest(range(_CONTEXT_STEP, most, _CONTEXT_STEP), fits) or 0

    fast = longest(most, None, lambda capacity: 0 if capacity.spilling else capacity.free_bytes)
    slow = longest(min(most, _AGENT_CONTEXT), _THRIFT[-1], lambda capacity: capacity.most_bytes)
    return max(fast, slow) or min(most, _CONTEXT_STEP)


def in_proportion(limits: Limits, capacities: Sequence[Capacity], weight_bytes: int) -> Limits:
    """The limits with a cache that suits the model's size: a small one has no use for many full contexts."""

    def suits(tokens: int) -> bool:
        state_bytes = sum(capacity.demand(replace(limits, cache_tokens=tokens)).state_bytes for capacity in capacities)
        return state_bytes <= _CACHE_TO_WEIGHTS * weight_bytes

    least = min(max(limits.context, _LEAST_CACHE_TOKENS), limits.cache_tokens)
    return replace(limits, cache_tokens=_largest(range(least, limits.cache_tokens + 1), suits) or least)


def plan_memory(
    backends: Collection[Ops],
    capacities: Sequence[Capacity],
    streams: int,
    context: int,
    stream_drafts: int,
    keeps_prefixes: bool = False,
) -> Limits:
    """Find the limits for a context that fit these capacities, or refuse it.

    Streams share as many cache tokens as fit. For one full context, speed is given up; less than one is refused. Tables
    leave the device first, then rounds narrow, and experts leave last. Rounds are then as wide as they can be again,
    since each reads the experts over the bus.

    Kept prefixes want room beside even a lone stream, and in time fill all that there is: they spare half of the
    memory that is shared.
    """

    def least(streams: int, context: int, thrift: tuple[int, int] | None = _THRIFT[-1]) -> Limits:
        return replace(limits_for(backends, streams, context, stream_drafts, thrift), cache_tokens=context)

    def fits(limits: Limits, budget: Callable[[Capacity], int] = lambda capacity: capacity.most_bytes) -> bool:
        return all(capacity.demand(limits).nbytes <= budget(capacity) for capacity in capacities)

    def spared(limits: Limits, cache_tokens: int) -> bool:
        limits = replace(limits, cache_tokens=cache_tokens)
        return fits(limits, lambda capacity: capacity.free_bytes // (2 if keeps_prefixes and capacity.shared else 1))

    choices = [least(streams, context, thrift) for thrift in (None, *_THRIFT)]
    whole = [] if any(capacity.spilling for capacity in capacities) else choices  # with every expert on its device
    fitting = [limits for limits in whole if fits(limits, lambda capacity: capacity.free_bytes + capacity.table_bytes)]
    if limits := next(iter(fitting or filter(fits, choices[1:])), None):
        sizes = range(context, max(streams, _KEPT_CONTEXTS * keeps_prefixes) * context + 1)
        return replace(limits, cache_tokens=_largest(sizes, partial(spared, limits)) or context)

    shorter = range(_CONTEXT_STEP, context, _CONTEXT_STEP)
    advice = []
    if fit := _largest(shorter, lambda size: fits(least(streams, size))):
        advice.append(f"--context {fit}")
    if fit := _largest(range(1, streams), lambda count: fits(least(count, context))):
        advice.append(f"--parallel {fit}")
    if not advice and (fit := _largest(shorter, lambda size: fits(least(1, size)))):
        advice.append(f"--context {fit} --parallel 1")
    short = max(capacities, key=lambda capacity: capacity.demand(choices[-1]).nbytes - capacity.most_bytes)
    raise SetupError(
        f"--context {context} with --parallel {streams} needs {gib(short.demand(choices[-1]).nbytes)} on {short.name} "
        f"beside the weights, but {gib(short.most_bytes)} is free; "
        f"{' or '.join(advice) or 'only a smaller model'} would fit"
    )


def _largest(values: range, fits: Callable[[int], bool]) -> int | None:
    fitting = bisect_left(values, True, key=lambda value: not fits(value))
    return values[fitting - 1] if fitting else None


def gib(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"
