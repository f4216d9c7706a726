"""From options to a round loop that is ready to serve."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from lanewise.core.build import build_name, hardware_name
from lanewise.core.compression.scorer import Scorer, open_scorer
from lanewise.core.drafters.copies import CopyDrafter
from lanewise.core.drafters.dflash import is_dflash
from lanewise.core.drafters.forced import ForcedDrafter
from lanewise.core.drafters.loading import drafter_type, load_network
from lanewise.core.drafters.models import DraftNetwork
from lanewise.core.errors import SetupError
from lanewise.core.family import family_of, open_synthetic, tokenizer_of
from lanewise.core.kernels.devices import ops_for
from lanewise.core.kernels.ops import Ops
from lanewise.core.lanes.calibration import SHORTEST_CONTEXT, calibrate
from lanewise.core.lanes.cost_cache import cached_costs
from lanewise.core.lanes.costs import FREE_ROWS, Costs, CostTable
from lanewise.core.lanes.drafts import Drafter
from lanewise.core.lanes.loop import Lanes
from lanewise.core.lanes.planner import Planner
from lanewise.core.lanes.runner import Runner
from lanewise.core.lanes.summary import Summary
from lanewise.core.model import Model, matrices_of, weight_bytes
from lanewise.core.options import DEFAULT_CONTEXT, Options
from lanewise.core.state.archive import Archive
from lanewise.core.state.cache import Cache
from lanewise.core.state.identity import identity_of
from lanewise.core.state.limits import Limits
from lanewise.core.state.plan import DEPTH, Memory, gib, plan_memory, target_memory
from lanewise.core.state.shelf import Shelf
from lanewise.core.state.store import Store
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.source import open_checkpoint

Report = Callable[[str], None]


def assemble(options: Options, report: Report = lambda line: None) -> Lanes:
    """Load, plan memory, warm up and calibrate. `report` hears of each step that may take long."""
    small = open_scorer(options)
    ops = ops_for(options.device)
    shelf = (
        Shelf(Path(options.kv_cache_dir).expanduser(), options.kv_cache_budget << 20) if options.kv_cache_dir else None
    )
    target = open_checkpoint(options.target) if options.target else open_synthetic(options.synthetic or "", ops.device)
    if is_dflash(target):
        raise target.error("it is a DFlash drafter; give it as --drafter, beside the model that it drafts for")
    family, tokenizer = family_of(target), tokenizer_of(target)
    load = family.load_rounded if options.cache_rounding else family.load
    if load is None:
        raise SetupError(f"--cache-rounding does not apply to {target.name}: the {family.name} family has no rounding")
    drafter = None if options.no_drafts else _open_drafter(options, ops)

    with _loading(target, family.name, ops, report):
        model = load(target, ops)
    with _loading(drafter, "drafter", ops, report) if drafter else nullcontext():
        network = None if options.no_drafts else load_network(options, drafter, target, model, tokenizer)
    with _loading(small, "scorer", ops, report) if small else nullcontext():
        scorer = Scorer(small, ops, options) if small else None

    context = options.context or min(DEFAULT_CONTEXT, model.max_context)
    if context > model.max_context:
        raise SetupError(f"--context {context} is more than the {model.max_context} that {target.name} supports")
    stream_drafts = 0 if options.no_drafts else DEPTH + (options.budget if network else 0)  # a copy, and a tree
    limits, memory = _plan(model, network, scorer, options, context, stream_drafts)

    report("Preparing kernels; the first start compiles them")
    runner = Runner(model, limits, network.taps if network else ())
    runner.recorder.warm_up()
    if tokenizer:
        tokenizer.warm_up()
    drafters: list[Drafter] = [] if options.no_drafts else [CopyDrafter(), ForcedDrafter()]
    if network:
        drafters.append(follower := drafter_type(network)(network, limits, options.budget))
        follower.warm_up()

    summary = Summary(
        name=target.name,
        family=family.name,
        device=str(ops.device),
        vocab=model.vocab,
        context=context,
        parallel=options.parallel,
        drafters=tuple(drafter.name for drafter in drafters),
        file_bytes=target.nbytes,
        weight_bytes=weight_bytes((model, network, scorer and scorer.model)),
        state_bytes=memory.state_bytes,
        workspace_bytes=memory.workspace_bytes,
        cache_tokens=limits.cache_tokens,
        arithmetic=f"{build_name(ops.device)} on {hardware_name(ops.device)}",
        scoring=scorer.scoring if scorer else None,
    )
    stores = [runner.store, *(drafter.store for drafter in drafters if drafter.store)]
    archive = _archive(shelf, stores, (target, drafter), options, ops, report) if shelf else None
    cache = None if options.no_prefix_cache else Cache(stores, options.snapshot_memory, ops.kind == "gpu", archive)
    lanes = Lanes(runner, Planner(limits, drafters, Costs(FREE_ROWS)), tokenizer, summary, cache)
    lanes.scorer = scorer
    if drafters and min(context, limits.cache_tokens // limits.streams) >= SHORTEST_CONTEXT:
        table = _costs(lanes, network, stream_drafts, report)
        lanes.planner.costs, lanes.summary = Costs(table), replace(summary, costs=table)
    return lanes


def _open_drafter(options: Options, ops: Ops) -> Checkpoint | None:
    if options.synthetic_drafter:
        return open_synthetic(options.synthetic_drafter, ops.device)
    return open_checkpoint(options.drafter) if options.drafter else None


@contextmanager
def _loading(checkpoint: Checkpoint, role: str, ops: Ops, report: Report) -> Iterator[None]:
    free = ops.free_bytes()
    refusal = SetupError(
        f"{checkpoint.name} has {gib(checkpoint.nbytes)} of weights, which do not fit in the {gib(free)} free on "
        f"{ops.device}; a file of at most {gib(int(free * 0.8))} would leave room to run"
    )
    if ops.kind == "cpu" and checkpoint.nbytes > free:  # the system would kill the process, not refuse it
        raise refusal
    report(f"Loading {checkpoint.name} ({role}, {gib(checkpoint.nbytes)}) on {ops.device}")
    try:
        yield
    except torch.OutOfMemoryError:
        raise refusal from None


def _plan(
    model: Model,
    network: DraftNetwork | None,
    scorer: Scorer | None,
    options: Options,
    context: int,
    stream_drafts: int,
) -> tuple[Limits, Memory]:
    def demand(limits: Limits) -> Memory:
        own = target_memory(model, limits) + (scorer.memory if scorer else Memory(0, 0))
        return own + drafter_type(network).memory(network, model, limits) if network else own

    try:
        free, keeps = model.ops.free_bytes(), not options.no_prefix_cache
        limits = plan_memory(model.ops, demand, options.parallel, context, stream_drafts, free, keeps)
    except SetupError as error:
        if network is None:
            raise
        raise SetupError(f"with the drafter {network.name}, {error}") from None
    return limits, demand(limits)


def _archive(
    shelf: Shelf,
    stores: Sequence[Store],
    checkpoints: tuple[Checkpoint, Checkpoint | None],
    options: Options,
    ops: Ops,
    report: Report,
) -> Archive:
    """The target's files serve with any drafter, or none."""
    report(f"Hashing the weights, which name the prefixes in {shelf.folder}")
    target, drafter = checkpoints
    own = identity_of(target, family_of(target).load, ops.device) + "\nrounded" * options.cache_rounding
    settings = options.drafter_bits, options.drafter_window, options.drafter_rope_base, options.drafter_mask_token
    drafters = f"{own}\n{drafter.fingerprint() if drafter else 'built in'} {settings}"
    return Archive(shelf, dict(zip(stores, (own, drafters), strict=False)))


def _costs(lanes: Lanes, network: DraftNetwork | None, stream_drafts: int, report: Report) -> CostTable:
    def time_rounds() -> CostTable:
        report("Timing rounds, once for this model and device")
        return calibrate(lanes, stream_drafts)

    model, limits = lanes.runner.model, lanes.runner.limits
    shapes = [(p.format.name, p.rows, p.columns) for matrix in matrices_of((model, network)) for p in matrix.parts]
    names = lanes.summary.name, lanes.summary.drafters, hardware_name(model.ops.device), build_name(model.ops.device)
    widths = [kind.width for kind in model.state]
    return cached_costs((names, shapes, widths, limits.streams, limits.drafts, stream_drafts), time_rounds)
