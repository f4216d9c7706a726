"""Builds a round loop: loads the weights, plans memory, warms up and calibrates."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from lanewise.core.compression.scorer import Scorer, open_scorer
from lanewise.core.compression.scoring import ScoringLoop
from lanewise.core.drafters.copies import CopyDrafter
from lanewise.core.drafters.forced import ForcedDrafter
from lanewise.core.drafters.models import DraftNetwork
from lanewise.core.errors import SetupError
from lanewise.core.family import family_of, tokenizer_of
from lanewise.core.lanes.calibration import SHORTEST_CONTEXT, calibrate
from lanewise.core.lanes.chunks import ChunkSizer
from lanewise.core.lanes.cost_cache import cached_costs
from lanewise.core.lanes.costs import FREE_ROWS, Costs
from lanewise.core.lanes.drafts import Drafter
from lanewise.core.lanes.idle_work import IdleWork
from lanewise.core.lanes.loop import Lanes
from lanewise.core.lanes.runner import Runner
from lanewise.core.lanes.scheduler import Scheduler
from lanewise.core.lanes.split import SplitLanes, SplitRunner
from lanewise.core.memory.disk_cache import DiskCache
from lanewise.core.memory.file_store import FileStore
from lanewise.core.memory.offload import offload_budget
from lanewise.core.memory.plan import DEPTH
from lanewise.core.memory.pool import StatePool
from lanewise.core.memory.prefix_cache import PrefixCache
from lanewise.core.memory.snapshots import Snapshots
from lanewise.core.messages.protocol import Loop, Report
from lanewise.core.messages.summary import CostTable, Summary
from lanewise.core.model import Stage, matrices_of, weight_bytes
from lanewise.core.model.tower import Tower
from lanewise.core.options import Options
from lanewise.core.ranks.group import Ranks
from lanewise.core.startup.cache_options import cache_flags
from lanewise.core.startup.drafter import drafter_type, load_network
from lanewise.core.startup.fitting import Demand, Usage, concessions, demands_of, fit, memory_of, usage_of
from lanewise.core.startup.identity import arithmetic_of, identity_of
from lanewise.core.startup.loading import TargetLoader, loading, open_model
from lanewise.core.startup.meeting import Leader, Wishes, agreed
from lanewise.core.startup.placement import Placement, place
from lanewise.core.startup.preflight import preflight
from lanewise.core.startup.tower import LoadedTower, load_tower
from lanewise.core.startup.updating import SplitUpdater, WeightUpdater
from lanewise.core.state.limits import Limits
from lanewise.core.text.tokenizer import Tokenizer
from lanewise.core.weights.checkpoint import Checkpoint, Share


@dataclass(frozen=True)
class _Loaded:
    """The weights on their devices, and the checkpoints that they came from."""

    placement: Placement
    target: Checkpoint
    drafter: Checkpoint | None
    tokenizer: Tokenizer | None
    stages: Sequence[Stage]
    network: DraftNetwork | None
    scorer: Scorer | None
    vision: LoadedTower | None
    ranks: Ranks | None

    @property
    def tower(self) -> Tower | None:
        return self.vision.tower if self.vision else None

    @property
    def demands(self) -> list[Demand]:
        return demands_of(self.stages, self.network, self.scorer, self.tower)

    @property
    def weight_bytes(self) -> int:
        return weight_bytes((self.stages, self.network, self.scorer and self.scorer.model, self.tower))

    def stream_drafts(self, options: Options) -> int:
        """The most drafts that one stream can have in a round: a copy, and a tree."""
        return 0 if options.no_drafts else DEPTH + (options.budget if self.network else 0)


def serving_loop(options: Options, report: Report) -> Loop:
    """The loop that answers users. It outlives the faults that it can, and has a scorer if prompts are compressed."""
    lanes, scorer = _assemble(options, report, serving=True)
    return IdleWork(ScoringLoop(lanes, scorer) if scorer else lanes)


def assemble(options: Options, report: Report = lambda line: None) -> Lanes:
    """The same lanes for measuring and verifying, in which every fault is raised."""
    return _assemble(options, report, serving=False)[0]


def _assemble(options: Options, report: Report, serving: bool) -> tuple[Lanes, Scorer | None]:
    """Load, plan memory, warm up and calibrate."""
    preflight(options)
    folder = options.kv_cache_dir and Path(os.path.expanduser(options.kv_cache_dir))
    file_store = FileStore(folder, options.kv_cache_budget << 20) if folder else None  # refused before any loading
    with Leader(options) if options.has_ranks else nullcontext() as leader:
        loaded = _load(options, report, leader)
        return _lanes(loaded, options, report, file_store, serving), loaded.scorer


def _lanes(loaded: _Loaded, options: Options, report: Report, file_store: FileStore | None, serving: bool) -> Lanes:
    with loaded.ranks.loading() if loaded.ranks else nullcontext():
        limits = _plan(loaded, options, report)
        report("Preparing kernels; the first start compiles them")
        runner, drafters = _warm_runner(loaded, limits), _warm_drafters(loaded, limits, options)
        if loaded.tokenizer:
            loaded.tokenizer.warm_up()
        summary = replace(_summary(loaded, limits, drafters), keeps_prefixes=not options.no_prefix_cache)

    if drafters and min(limits.context, limits.cache_tokens // limits.streams) >= SHORTEST_CONTEXT:
        summary = replace(summary, costs=_costs(loaded, runner, drafters, summary, options, report))
    cache, backends = None, loaded.placement.backends
    if not options.no_prefix_cache:
        pools = [runner.pool, *(drafter.pool for drafter in drafters if drafter.pool)]
        card = next((ops.device for ops in backends if ops.has_card), None)
        snapshots = Snapshots(pools, options.snapshot_memory, card)
        offload_bytes = offload_budget(options.offload_memory, not all(ops.in_host_memory for ops in backends))
        disk = _disk_cache(file_store, pools, loaded, options, report) if file_store else None
        cache = PrefixCache(pools, snapshots, disk, offload_bytes)
    # With experts on the host, a narrow chunk reads nearly all of them over the bus, and takes as long as a wide one.
    spilled = any(ops.spill.nbytes(moved=True)[1] for ops in backends)
    chunks = None if spilled else ChunkSizer(limits, runner.buckets)
    costs = Costs(summary.costs or FREE_ROWS)
    scheduler = Scheduler(limits, drafters, costs, chunks=chunks, choice_rows=runner.choice_rows)
    updated = loaded.target, options, runner, loaded.vision is not None and not loaded.vision.mmproj
    updater = SplitUpdater(loaded.ranks, *updated) if loaded.ranks else WeightUpdater(*updated)
    loop = SplitLanes if loaded.ranks else Lanes
    return loop(runner, scheduler, loaded.tokenizer, summary, cache, serving, updater)


def _load(options: Options, report: Report, leader: Leader | None) -> _Loaded:
    small, placement = open_scorer(options), place(options)
    target = open_model(options.target, options.synthetic, placement.maker)
    loader, tokenizer = TargetLoader(target, options, report), tokenizer_of(target, options.chat_template)
    named = not options.no_drafts and (options.drafter or options.synthetic_drafter)
    drafter = open_model(options.drafter, options.synthetic_drafter, placement.drafter.device) if named else None

    ranks = leader.meet(loader, placement.stages[0], report) if leader else None
    stages, network = loader.stages(placement), None
    vision = load_tower(options, target, stages[0].model, report)
    if not options.no_drafts and (drafter or not ranks or _has_drafter(loader, placement, options, tokenizer)):
        with loading(drafter, "drafter", placement.drafter, report) if drafter else nullcontext():
            network = load_network(options, drafter, target, loader.lender(stages, placement.drafter), tokenizer)
    with loading(small, "scorer", placement.drafter, report) if small else nullcontext():
        scorer = Scorer(small, placement.drafter, options) if small else None
    return _Loaded(placement, target, drafter, tokenizer, stages, network, scorer, vision, ranks)


def _has_drafter(loader: TargetLoader, placement: Placement, options: Options, tokenizer: Tokenizer | None) -> bool:
    """Whether the target's own file holds one. The shapes tell, so that a rank reads no whole tables in vain."""
    shapes = replace(loader.checkpoint, share=Share())
    return load_network(options, None, shapes, loader.shapes(placement.drafter), tokenizer) is not None


def _plan(loaded: _Loaded, options: Options, report: Report) -> Limits:
    """The limits that fit in the memory that the weights leave."""
    most, network, drafts = loaded.stages[-1].model.max_context, loaded.network, loaded.stream_drafts(options)
    if (options.context or 0) > most:
        raise SetupError(f"--context {options.context} is more than the {most} that {loaded.target.name} supports")
    if ranks := loaded.ranks:
        ranks.share()  # by when all have loaded, since they may share their memory
    try:
        limits = fit(loaded.placement.stages, loaded.demands, options, most, drafts, loaded.weight_bytes)
    except SetupError as error:
        cause = f"{error}; --no-mmproj saves the tower's memory" if loaded.tower else str(error)
        raise SetupError(f"with the drafter {network.name}, {cause}" if network else cause) from None
    if ranks:
        wishes = Wishes(options.context, limits.streams, options.no_prefix_cache, drafts, bool(loaded.tower))
        ranks.share(asdict(wishes))
        limits = agreed(ranks, limits)
    for line in concessions(loaded.placement, options, limits, most, drafts):
        report(line)
    return limits


def _warm_runner(loaded: _Loaded, limits: Limits) -> Runner:
    stages, network = loaded.stages, loaded.network
    taps, taps_to = (network.taps, network.ops.device) if network else ((), None)
    if loaded.ranks:
        runner: Runner = SplitRunner(loaded.ranks, stages[0], limits, bool(loaded.tower), taps, taps_to, loaded.tower)
    else:
        runner = Runner(stages, limits, taps, taps_to, loaded.tower)
    if loaded.tower:
        loaded.tower.warm_up()
    runner.warm_up()
    return runner


def _warm_drafters(loaded: _Loaded, limits: Limits, options: Options) -> list[Drafter]:
    drafters: list[Drafter] = [] if options.no_drafts else [CopyDrafter(), ForcedDrafter()]
    if network := loaded.network:
        drafters.append(drafter := drafter_type(network)(network, limits, options.budget))
        drafter.warm_up()
    return drafters


def _summary(loaded: _Loaded, limits: Limits, drafters: Sequence[Drafter]) -> Summary:
    backends, weights = loaded.placement.backends, loaded.weight_bytes
    own = usage_of(loaded.placement, weights, memory_of(loaded.demands, limits))
    usages = [Usage(*each) for each in loaded.ranks.share(own)] if loaded.ranks else [own]
    return Summary(
        name=loaded.target.name,
        family=family_of(loaded.target).name,
        device=", ".join(usage.devices for usage in usages),
        vocab=loaded.stages[-1].model.vocab,
        context=limits.context,
        parallel=limits.streams,
        drafters=tuple(drafter.name for drafter in drafters),
        file_bytes=loaded.target.nbytes,
        weight_bytes=sum(usage.weight_bytes for usage in usages),
        state_bytes=sum(usage.state_bytes for usage in usages),
        workspace_bytes=sum(usage.workspace_bytes for usage in usages),
        cache_tokens=limits.cache_tokens,
        arithmetic=arithmetic_of(loaded.stages),
        scoring=loaded.scorer.scoring if loaded.scorer else None,
        longest_round_s=max(ops.longest_round_s(limits.rows, weights) for ops in backends),
        images=loaded.tower.processor if loaded.tower else None,
        ranks=len(usages),
    )


def _disk_cache(
    file_store: FileStore, pools: Sequence[StatePool], loaded: _Loaded, options: Options, report: Report
) -> DiskCache:
    """Name each pool's files by all that decides its bits. The target's serve with any drafter, or none."""
    report(f"Hashing the weights, which name the prefixes in {file_store.folder}")
    target, drafter = loaded.target, loaded.drafter.fingerprint() if loaded.drafter else "built in"
    own = "\n".join([identity_of(target, family_of(target).load, loaded.stages), *cache_flags(options)])
    own += f"\n{loaded.vision.identity()}" if loaded.vision else ""
    own += f"\n{options.tensor_parallel} ranks" if loaded.ranks else ""  # an entry's columns lie in their order
    settings = options.drafter_bits, options.drafter_window, options.drafter_rope_base, options.drafter_mask_token
    drafters = f"{own}\n{drafter} {settings} {loaded.placement.drafter.hardware}"
    return DiskCache(file_store, dict(zip(pools, (own, drafters), strict=False)))


def _costs(
    loaded: _Loaded, runner: Runner, drafters: Sequence[Drafter], summary: Summary, options: Options, report: Report
) -> CostTable:
    """What rounds cost. They are timed at the first start, and kept under all that decides them."""
    stages, network, placement, drafts = loaded.stages, loaded.network, loaded.placement, loaded.stream_drafts(options)

    def time_rounds() -> CostTable:
        report("Timing rounds, once for this model and device")
        return calibrate(runner, drafters, summary, drafts)

    shapes = [(p.format.name, p.rows, p.columns) for matrix in matrices_of((stages, network)) for p in matrix.parts]
    names = summary.name, summary.drafters, summary.device, summary.arithmetic
    places = [stage.layers for stage in stages], placement.drafter.device, placement.drafter.hardware
    spilled = [ops.spill.nbytes(moved=True) for ops in placement.backends]
    state = [repr(kind) for kind in (*runner.pool.extents, *(network.kept.values() if network else ()))]
    rounds = runner.limits.streams, runner.limits.drafts, drafts, runner.buckets, options.nnodes
    return cached_costs((names, places, spilled, shapes, state, rounds), time_rounds)
