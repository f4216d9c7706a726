"""One run of `train-drafter`: check, load, train, and measure the folder as it will be served."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from lanewise.bench.acceptance import acceptance
from lanewise.bench.drafted import Row
from lanewise.core.drafters.training.folder import DrafterFolder, History, locked
from lanewise.core.drafters.training.recipe import Recipe
from lanewise.core.drafters.training.trainer import Trainer
from lanewise.core.errors import SetupError
from lanewise.core.messages.request import Request
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.startup.training import TrainingTarget
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.source import open_checkpoint, open_path
from lanewise.training.prompt_file import PromptFile
from lanewise.training.prompts import OWN_PROMPT_TOKENS, Encoder, Prompts
from lanewise.training.session import Session, Surroundings, as_time
from lanewise.training.writer import Writer

_MEASURING_SHARE, _LONGEST_MEASURING_S = 0.17, 45.0
_LEAST_SHARE = 0.5  # of the time that training gets, however long the loading took
_LONGEST_PROMPT = 32768  # tokens, unless --context is given
_ADAPTING = 0.25  # of the learning rate, for a drafter that was trained elsewhere
_OVERRIDES = ("drafter_window", "drafter_rope_base", "drafter_mask_token")


@dataclass(frozen=True)
class Job:
    options: Options
    out: Path
    seconds: float
    prompts: PromptFile | None = None
    origin: str | None = None  # the drafter to start from


@dataclass(frozen=True)
class Outcome:
    history: History | None  # of the folder's checkpoint, if it has one
    rows: Sequence[Row] | None  # of the closing measure; None if the run was stopped


@dataclass(frozen=True)
class _Trained:
    """What the closing measure needs, once the target's first copy has gone."""

    deadline: float
    held_out: Mapping[str, Sequence[Request]]
    context: int


Guard = Callable[[], AbstractContextManager[object]]


def train(job: Job, surroundings: Surroundings, guard: Guard = nullcontext) -> Outcome:
    """`guard` is entered for as long as stopping at once would lose work."""
    given = [name for name in _OVERRIDES if getattr(job.options, name) is not None]
    if given and not job.origin:
        raise SetupError(f"--{given[0].replace('_', '-')} describes the drafter of --from, and none is named")
    with locked(job.out) as descriptor:
        target = TrainingTarget(replace(job.options, drafter=None), surroundings.report)
        origin = open_checkpoint(job.origin) if job.origin else None
        same = origin and origin.folder and origin.folder.samefile(job.out)
        folder = DrafterFolder(job.out, descriptor, target.name, origin.name if origin and not same else None)
        try:
            trained = _train(job, target, open_path(job.out) if folder.history else origin, folder, surroundings, guard)
        except torch.OutOfMemoryError:
            kept = f"; {job.out} keeps its last checkpoint" if folder.history else ""
            raise SetupError(f"training ran out of memory; give it a lower --parallel or --gpu-memory{kept}") from None
        if surroundings.stop.is_set():
            return Outcome(folder.history, None)
        del target
        gc.collect()
        return Outcome(folder.history, _measure(job, trained, surroundings))


def _train(
    job: Job,
    target: TrainingTarget,
    start: Checkpoint | None,
    folder: DrafterFolder,
    surroundings: Surroundings,
    guard: Guard,
) -> _Trained:
    clock, report, file, before = surroundings.clock, surroundings.report, job.prompts, folder.history or History()
    started, encoder = clock(), Encoder(target.tokenizer, job.options)
    if file and not target.tokenizer:
        raise SetupError(f"--prompts needs a tokenizer, and {target.name} has none")
    longest = max(line.size for line in (*file.training, *file.held_out)) if file else 0
    prompt_tokens = min(sum(map(len, encoder.frame())) + OWN_PROMPT_TOKENS + longest, _LONGEST_PROMPT)
    recipe = target.load(start)
    loading_s = clock() - started
    workshop = target.workshop(recipe, prompt_tokens)
    context = workshop.lanes.summary.context
    prompts = Prompts(encoder, target.model.vocab, context, job.options.temperature, str(before.steps), report)
    held_out = prompts.held_out(file)

    report(_described(recipe))
    if folder.history:
        report(f"Going on from {job.out}, after {before.steps:,} steps in {as_time(before.seconds)}")
    measuring_s = loading_s + min(_MEASURING_SHARE * job.seconds, _LONGEST_MEASURING_S)
    seconds = max(started + job.seconds - measuring_s - clock(), _LEAST_SHARE * job.seconds)
    # A short run after a long one must not shake loose more than it has time to settle.
    gentleness = (_ADAPTING if folder.adapted else 1) * (seconds / (seconds + before.seconds)) ** 0.5

    def make_trainer(tap_sizes: Tensor) -> Trainer:
        weights = target.weights_of(start, recipe.sizes) if start else None
        return Trainer(target.model, recipe, tap_sizes, weights, gentleness=gentleness)

    writer = Writer(workshop, prompts.of_file(file) if file else prompts.own(recipe.reply_tokens // 6))
    with closing(workshop.lanes), guard():
        Session(workshop, writer, make_trainer, folder, seconds, surroundings).run()
    tokens = recipe.reply_tokens // (2 if target.model.ops.has_card else 4)
    kinds = {kind: [replace(request, max_tokens=tokens) for request in own] for kind, own in held_out.items()}
    longest = max((len(request.prompt) for own in kinds.values() for request in own), default=0)
    return _Trained(started + job.seconds, kinds, min(longest + tokens, context))


def _measure(job: Job, trained: _Trained, surroundings: Surroundings) -> list[Row]:
    surroundings.report(f"Saved {job.out}. Measuring it on prompts that it was not trained on")
    sized = replace(job.options, context=trained.context, parallel=1, no_prefix_cache=True)
    with closing(assemble(replace(sized, drafter=str(job.out.absolute())))) as lanes:
        modes = "served", "full chains"
        return list(acceptance(lanes, trained.held_out, modes, lambda: surroundings.clock() >= trained.deadline))


def _described(recipe: Recipe) -> str:
    config, anchors = recipe.config, recipe.sequences * recipe.anchors
    return (
        f"The drafter has {config.layers} layers and {recipe.parameters / 1e6:,.1f} million parameters, and taps "
        f"layers {', '.join(map(str, config.taps))}. A step has {anchors:,} blocks of {config.block_size}"
    )
