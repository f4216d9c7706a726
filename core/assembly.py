"""From options to a round loop that is ready to serve."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from lanewise.core.build import hardware_name
from lanewise.core.compression.scorer import Scorer, open_scorer
from lanewise.core.drafters.copies import CopyDrafter
from lanewise.core.drafters.dflash import is_dflash
from lanewise.core.drafters.forced import ForcedDrafter
from lanewise.core.drafters.loading import drafter_type, load_network
from lanewise.core.drafters.models import DraftNetwork
from lanewise.core.errors import SetupError
from lanewise.core.family import family_of, open_synthetic, tokenizer_of
from lanewise.core.fitting import concessions, demands_of, fit, memory_of
from lanewise.core.lanes.calibration import SHORTEST_CONTEXT, calibrate
from lanewise.core.lanes.cost_cache import cached_costs
from lanewise.core.lanes.costs import FREE_ROWS, Costs, CostTable
from lanewise.core.lanes.drafts import Drafter
from lanewise.core.lanes.host import Report
from lanewise.core.lanes.loop import Lanes
from lanewise.core.lanes.planner import Planner
from lanewise.core.lanes.runner import Runner
from lanewise.core.lanes.summary import Summary
from lanewise.core.loading import TargetLoader, loading
from lanewise.core.model import Stage, matrices_of, weight_bytes
from lanewise.core.options import Options
from lanewise.core.placement import Placement, place
from lanewise.core.preflight import preflight
from lanewise.core.recaching import cache_flags, loader_for
from lanewise.core.state.archive import Archive
from lanewise.core.state.cache import Cache
from lanewise.core.state.identity import arithmetic_of, identity_of
from lanewise.core.state.plan import DEPTH
from lanewise.core.state.shelf import Shelf
from lanewise.core.state.store import Store
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.source import open_checkpoint

_SLOW_CPU_BYTES_S = 5e9  # of weights, that one slow core applies to a row in a second
_SLOW_GPU_ROUND_S = 30.0  # with experts on the host, or a kernel still to compile


def assemble(options: Options, report: Report = lambda line: None) -> Lanes:
    """Load, plan memory, warm up and calibrate. `report` hears of each step that may take long."""
    preflight(options)
    small, placement = open_scorer(options), place(options)
    shelf = (
        Shelf(Path(options.kv_cache_dir).expanduser(), options.kv_cache_budget << 20) if options.kv_cache_dir else None
    )
    target = _open(options.target, options.synthetic, placement.maker)
    if is_dflash(target):
        raise target.error("it is a DFlash drafter; give it as --drafter, beside the model that it drafts for")
    family, tokenizer = family_of(target), tokenizer_of(target, options.chat_template)
    load = loader_for(family, target, options)
    named = not options.no_drafts and (options.drafter or options.synthetic_drafter)
    drafter = _open(options.drafter, options.synthetic_drafter, placement.drafter.device) if named else None

    loader, network = TargetLoader(target, load, report), None
    stages = loader.stages(placement, family.name)
    if not options.no_drafts:
        with loading(drafter, "drafter", placement.drafter, report) if drafter else nullcontext():
            network = load_network(options, drafter, target, loader.lender(stages, placement.drafter), tokenizer)
    with loading(small, "scorer", placement.drafter, report) if small else nullcontext():
        scorer = Scorer(small, placement.drafter, options) if small else None

    model = stages[-1].model
    if (options.context or 0) > model.max_context:
        raise SetupError(
            f"--context {options.context} is more than the {model.max_context} that {target.name} supports"
        )
    stream_drafts = 0 if options.no_drafts else DEPTH + (options.budget if network else 0)  # a copy, and a tree
    demands, weights = demands_of(stages, network, scorer), weight_bytes((stages, network, scorer and scorer.model))
    try:
        limits = fit(placement.stages, demands, options, model.max_context, stream_drafts, weights)
    except SetupError as error:
        raise SetupError(f"with the drafter {network.name}, {error}" if network else str(error)) from None
    for line in concessions(placement, options, limits, model.max_context, stream_drafts):
        report(line)

    report("Preparing kernels; the first start compiles them")
    runner = Runner(stages, limits, network.taps, network.ops.device) if network else Runner(stages, limits)
    runner.warm_up()
    if tokenizer:
        tokenizer.warm_up()
    drafters: list[Drafter] = [] if options.no_drafts else [CopyDrafter(), ForcedDrafter()]
    if network:
        drafters.append(follower := drafter_type(network)(network, limits, options.budget))
        follower.warm_up()

    memory, spilled = memory_of(demands, limits), sum(sum(ops.spill.nbytes(moved=True)) for ops in placement.backends)
    summary = Summary(
        name=target.name,
        family=family.name,
        device=", ".join(str(ops.device) for ops in placement.stages),
        vocab=model.vocab,
        context=limits.context,
        parallel=options.parallel,
        drafters=tuple(drafter.name for drafter in drafters),
        file_bytes=target.nbytes,
        weight_bytes=weights - spilled,
        state_bytes=memory.state_bytes,
        workspace_bytes=memory.workspace_bytes,
        cache_tokens=limits.cache_tokens,
        arithmetic=arithmetic_of(stages),
        scoring=scorer.scoring if scorer else None,
        longest_round_s=_longest_round_s(placement, limits.rows, weights),
    )
    stores = [runner.store, *(drafter.store for drafter in drafters if drafter.store)]
    draft_device = placement.drafter.device
    archive = _archive(shelf, stores, (target, drafter), options, stages, draft_device, report) if shelf else None
    pinned = any(ops.kind == "gpu" for ops in placement.backends)
    cache = None if options.no_prefix_cache else Cache(stores, options.snapshot_memory, pinned, archive)
    lanes = Lanes(runner, Planner(limits, drafters, Costs(FREE_ROWS)), tokenizer, summary, cache)
    lanes.scorer = scorer
    if drafters and min(limits.context, limits.cache_tokens // limits.streams) >= SHORTEST_CONTEXT:
        table = _costs(lanes, network, placement, stream_drafts, report)
        lanes.planner.costs, lanes.summary = Costs(table), replace(summary, costs=table)
    return lanes


def _open(name: str | None, synthetic: str | None, device: torch.device) -> Checkpoint:
    return open_checkpoint(name) if name else open_synthetic(synthetic or "", device)


def _longest_round_s(placement: Placement, rows: int, weight_bytes: int) -> float:
    on_cpu = any(ops.kind == "cpu" for ops in placement.backends)
    return rows * weight_bytes / _SLOW_CPU_BYTES_S if on_cpu else _SLOW_GPU_ROUND_S


def _archive(
    shelf: Shelf,
    stores: Sequence[Store],
    checkpoints: tuple[Checkpoint, Checkpoint | None],
    options: Options,
    stages: Sequence[Stage],
    draft_device: torch.device,
    report: Report,
) -> Archive:
    """The target's files serve with any drafter, or none."""
    report(f"Hashing the weights, which name the prefixes in {shelf.folder}")
    target, drafter = checkpoints
    own = "\n".join([identity_of(target, family_of(target).load, stages), *cache_flags(options)])
    settings = options.drafter_bits, options.drafter_window, options.drafter_rope_base, options.drafter_mask_token
    drafters = f"{own}\n{drafter.fingerprint() if drafter else 'built in'} {settings} {hardware_name(draft_device)}"
    return Archive(shelf, dict(zip(stores, (own, drafters), strict=False)))


def _costs(
    lanes: Lanes, network: DraftNetwork | None, placement: Placement, stream_drafts: int, report: Report
) -> CostTable:
    def time_rounds() -> CostTable:
        report("Timing rounds, once for this model and device")
        return calibrate(lanes, stream_drafts)

    stages, limits, summary = lanes.runner.stages, lanes.runner.limits, lanes.summary
    shapes = [(p.format.name, p.rows, p.columns) for matrix in matrices_of((stages, network)) for p in matrix.parts]
    names = summary.name, summary.drafters, summary.device, summary.arithmetic
    places = [stage.layers for stage in stages], placement.drafter.device, hardware_name(placement.drafter.device)
    spilled = [ops.spill.nbytes(moved=True) for ops in placement.backends]
    state = [repr(kind) for kind in (*lanes.runner.model.state, *(network.kept.values() if network else ()))]
    rounds = limits.streams, limits.drafts, stream_drafts, lanes.runner.buckets
    return cached_costs((names, places, spilled, shapes, state, rounds), time_rounds)
