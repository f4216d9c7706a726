"""From options to a round loop that is ready to serve."""

from collections.abc import Callable

import torch

from lanewise.core.drafters.copies import CopyDrafter
from lanewise.core.drafters.draft_model import DraftModel
from lanewise.core.errors import ModelError, SetupError
from lanewise.core.family import family_of, open_synthetic
from lanewise.core.kernels.devices import ops_for
from lanewise.core.kernels.ops import Ops
from lanewise.core.lanes.drafts import Drafter
from lanewise.core.lanes.loop import Lanes
from lanewise.core.lanes.planner import Planner
from lanewise.core.lanes.runner import Runner
from lanewise.core.lanes.summary import Summary
from lanewise.core.model import Model
from lanewise.core.options import DEFAULT_CONTEXT, Options
from lanewise.core.state.plan import gib, plan_memory
from lanewise.core.text.tokenizer import Tokenizer, load_tokenizer
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.source import open_checkpoint


def assemble(options: Options, report: Callable[[str], None] = lambda line: None) -> Lanes:
    """Load, plan and warm up. `report` hears of each step that may take long."""
    ops = ops_for(options.device)
    target = open_checkpoint(options.target) if options.target else open_synthetic(options.synthetic or "", ops.device)
    draft = open_checkpoint(options.drafter) if options.drafter and not options.no_drafts else None
    family, tokenizer = family_of(target), load_tokenizer(target)

    models = [_load(checkpoint, ops, report) for checkpoint in (target, draft) if checkpoint]
    if draft:
        _check_vocabulary(draft, models[1], models[0], tokenizer)
    context = options.context or min(DEFAULT_CONTEXT, models[0].max_context)
    if context > models[0].max_context:
        raise SetupError(f"--context {context} is more than the {models[0].max_context} that {target.name} supports")
    plan = plan_memory(models, options.parallel, context, not options.no_drafts, ops.free_bytes())

    drafters: list[Drafter] = [] if options.no_drafts else [CopyDrafter()]
    runners = [Runner(models[0], plan.limits, sorted({tap for drafter in drafters for tap in drafter.taps}))]
    if draft:
        runners.append(Runner(models[1], plan.limits))
        guess_cost = models[1].round_bytes / models[0].round_bytes + ops.row_cost
        drafters.append(DraftModel(draft.name, runners[1], guess_cost))
    report("Preparing kernels; the first start compiles them")
    for runner in runners:
        runner.warm_up()

    summary = Summary(
        name=target.name,
        family=family.name,
        device=str(ops.device),
        vocab=models[0].vocab,
        context=context,
        parallel=options.parallel,
        drafters=tuple(drafter.name for drafter in drafters),
        file_bytes=target.nbytes,
        weight_bytes=sum(model.weight_bytes for model in models),
        state_bytes=plan.state_bytes,
        workspace_bytes=plan.workspace_bytes,
        cache_tokens=plan.limits.cache_tokens,
    )
    planner = Planner(plan.limits, ops.mixed_rows, drafters, lambda rows: 1 + ops.row_cost * runners[0].padded(rows))
    return Lanes(runners[0], planner, drafters, tokenizer, summary)


def _load(checkpoint: Checkpoint, ops: Ops, report: Callable[[str], None]) -> Model:
    family, free = family_of(checkpoint), ops.free_bytes()
    refusal = SetupError(
        f"{checkpoint.name} has {gib(checkpoint.nbytes)} of weights, which do not fit in the {gib(free)} free on "
        f"{ops.device}; a file of at most {gib(int(free * 0.8))} would leave room to run"
    )
    if ops.kind == "cpu" and checkpoint.nbytes > free:  # the system would kill the process, not refuse it
        raise refusal
    report(f"Loading {checkpoint.name} ({family.name}, {gib(checkpoint.nbytes)}) on {ops.device}")
    try:
        return family.load(checkpoint, ops)
    except torch.OutOfMemoryError:
        raise refusal from None


def _check_vocabulary(draft: Checkpoint, model: Model, target: Model, tokenizer: Tokenizer | None) -> None:
    if model.vocab != target.vocab:
        raise ModelError(f"drafter {draft.name} has {model.vocab} tokens, but the target has {target.vocab}")
    if tokenizer and (own := load_tokenizer(draft)):
        for token, (ours, theirs) in enumerate(zip(own.pieces, tokenizer.pieces, strict=False)):
            if ours and theirs and ours != theirs:
                raise ModelError(f"drafter {draft.name} has another vocabulary: its token {token} is not the target's")
