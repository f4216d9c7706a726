"""Loads a target to train a drafter for, and shares the memory between the trainer, the streams and their taps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from lanewise.core.drafters.dflash.config import Config
from lanewise.core.drafters.dflash.dialects import dialect_of
from lanewise.core.drafters.dflash.network import DFlash
from lanewise.core.drafters.dflash.sizes import Sizes
from lanewise.core.drafters.training.recipe import Recipe, choose_recipe, compute_type, designs
from lanewise.core.drafters.training.recorder import TapRecorder
from lanewise.core.drafters.training.samples import TAP_TYPE, SampleStore
from lanewise.core.drafters.training.tables import choose_mask
from lanewise.core.errors import SetupError
from lanewise.core.family import family_of, tokenizer_of
from lanewise.core.lanes.costs import FREE_ROWS, Costs
from lanewise.core.lanes.loop import Lanes
from lanewise.core.lanes.runner import Runner
from lanewise.core.lanes.scheduler import Scheduler
from lanewise.core.memory.plan import Memory, gib, limits_for
from lanewise.core.memory.prefix_cache import PrefixCache
from lanewise.core.memory.snapshots import Snapshots
from lanewise.core.memory.workspace import stage_memory
from lanewise.core.messages.protocol import Report
from lanewise.core.messages.summary import Summary
from lanewise.core.model import Model, weight_bytes
from lanewise.core.options import Options
from lanewise.core.startup.drafter import load_network
from lanewise.core.startup.fitting import Demand, fit, memory_of
from lanewise.core.startup.loading import TargetLoader, open_model
from lanewise.core.startup.placement import place
from lanewise.core.startup.preflight import preflight
from lanewise.core.state.limits import Limits
from lanewise.core.weights.checkpoint import Checkpoint, Share
from lanewise.core.weights.loading import Weights

_STREAMS_SHARE = 0.6  # of what a step leaves, for the engine's streams and the taps of their unfinished replies
_TAPS_SHARE = {True: 0.8, False: 0.3}  # of what is left after that, on a GPU and on the host
_STREAM_TOKENS = 1024  # of cache that a stream is given, on average
_MOST_TAP_ROWS = 1 << 24


@dataclass(frozen=True, eq=False)
class Workshop:
    """A round loop whose replies go into a store, and the recipe that the memory was planned for."""

    lanes: Lanes
    recorder: TapRecorder
    store: SampleStore
    recipe: Recipe


class TrainingTarget:
    """A target that is opened at once, so that the cheap checks can come before `load`."""

    def __init__(self, options: Options, report: Report) -> None:
        preflight(options)
        self._options, self._report, self._placement = options, report, place(options)
        self.checkpoint = open_model(options.target, options.synthetic, self._placement.maker)
        self._loader = TargetLoader(self.checkpoint, options, report)
        self.tokenizer = tokenizer_of(self.checkpoint, options.chat_template)

    def load(self, start: Checkpoint | None) -> Recipe:
        """Load the weights, and choose a recipe: for the drafter to `start` from, or for a new one."""
        self._stages = self._loader.stages(self._placement)
        self.model: Model = self._loader.lender(self._stages, ops := self._placement.drafter)
        drafters = [self._design_of(start)] if start else [*designs(self.model, self._mask_token(), ops.has_card)]
        return choose_recipe(drafters, self.model.vocab, compute_type(ops), ops.has_card, ops.free_bytes())

    def workshop(self, recipe: Recipe, prompt_tokens: int) -> Workshop:
        """Plan the memory and warm up, for prompts of up to so many tokens if the options name no context."""
        options, stages, ops = self._options, self._stages, self._placement.drafter
        most, taps = self.model.max_context, recipe.config.taps
        if (options.context or 0) > most:
            raise SetupError(f"--context {options.context} is more than the {most} that {self.name} supports")
        context = options.context or min(prompt_tokens + recipe.reply_tokens, most)
        row_bytes, step_bytes = recipe.feature_width * TAP_TYPE.itemsize, self._step_bytes(recipe)

        def least_rows(limits: Limits) -> int:
            """Unfinished replies can hold two thirds of these, and the rest always keeps some samples."""
            return 3 * (limits.streams + 1) * min(recipe.longest, limits.context) // 2

        def of_taps(limits: Limits) -> Memory:
            return Memory(row_bytes * least_rows(limits), 3 * 4 * recipe.feature_width * limits.rows)

        demands: list[Demand] = [
            (stage.model.ops, partial(stage_memory, stage, taps, stages=stages)) for stage in stages
        ]
        demands.append((ops, of_taps))
        streams = options.parallel or self._streams(demands, context, step_bytes)
        demands.append((ops, lambda limits: Memory(step_bytes, 0)))
        sized = replace(options, context=context, parallel=streams)
        limits = fit(self._placement.stages, demands, sized, most, 0, weight_bytes(stages))
        limits = replace(limits, cache_tokens=min(limits.cache_tokens, _cache_tokens(streams, context)))
        spare = ops.free_bytes() - memory_of([demand for demand in demands if demand[0] is ops], limits).nbytes
        rows = least_rows(limits) + min(int(_TAPS_SHARE[ops.has_card] * max(spare, 0)) // row_bytes, _MOST_TAP_ROWS)

        self._report(f"Preparing kernels for {streams} streams, with {gib(rows * row_bytes)} for their taps")
        runner = Runner(stages, limits, taps, ops.device)
        runner.warm_up()
        store = SampleStore(rows, recipe.feature_width, ops.device)
        recorder = TapRecorder(store, recipe)
        shared = prompt_tokens > 2 * recipe.reach and not options.no_prefix_cache  # as an agent's long prompts are
        card = ops.device if ops.has_card else None
        cache = PrefixCache([runner.pool], Snapshots([runner.pool], None, card)) if shared else None
        scheduler = Scheduler(replace(limits, mixed_rows=limits.rows - streams), [recorder], Costs(FREE_ROWS))
        summary = self._summary(limits, memory_of(demands, limits))
        return Workshop(Lanes(runner, scheduler, self.tokenizer, summary, cache), recorder, store, recipe)

    def weights_of(self, start: Checkpoint, sizes: Sizes) -> dict[str, Tensor]:
        """The weights of the drafter that `load` was given, in float32 and under the loader's names."""
        dialect = dialect_of(start)
        assert dialect
        weights = Weights.open(start, self.model.ops, sizes.shapes(), dialect)
        return {name: weights.floats(name) for name in sizes.shapes()}

    @property
    def name(self) -> str:
        return self.checkpoint.name

    def _step_bytes(self, recipe: Recipe) -> int:
        return recipe.step_bytes(self.model.vocab, compute_type(self.model.ops))

    def _design_of(self, start: Checkpoint) -> tuple[Sizes, Config]:
        """As serving would load it, so with the same defaults, overrides and refusals."""
        dialect, shapes = dialect_of(start), replace(start, share=Share())
        network = dialect and load_network(self._options, shapes, self.checkpoint, self.model, self.tokenizer)
        if not dialect or type(network) is not DFlash:
            raise start.error("--from adapts only a plain DFlash that can draft for the target; leave it out")
        config = replace(network.config, target_layers=len(self.model.blocks), vocab=self.model.vocab)
        return Sizes.of(start, dialect), config

    def _mask_token(self) -> int:
        if (tokenizer := self.tokenizer) is None:
            return choose_mask(self.model, ())
        used = {*tokenizer.stop_ids, tokenizer.bos}
        unused = [token for token in range(self.model.vocab) if not tokenizer.piece(token) and token not in used]
        return choose_mask(self.model, unused)

    def _streams(self, demands: Sequence[Demand], context: int, step_bytes: int) -> int:
        """As many as a recorded round holds, since only the tokens a second count here, if they fit their share."""
        backends, own = self._placement.stages, self._placement.drafter
        free = {ops: ops.free_bytes() - step_bytes * (ops is own) for ops in self._placement.backends}

        def fits(streams: int) -> bool:
            limits = replace(limits_for(backends, streams, context, 0), cache_tokens=_cache_tokens(streams, context))
            return all(
                memory_of([demand for demand in demands if demand[0] is ops], limits).nbytes <= _STREAMS_SHARE * nbytes
                for ops, nbytes in free.items()
            )

        most = min(ops.buckets[-1] for ops in backends)
        return next((streams for streams in own.buckets[::-1] if streams <= most and fits(streams)), 1)

    def _summary(self, limits: Limits, memory: Memory) -> Summary:
        return Summary(
            name=self.name,
            family=family_of(self.checkpoint).name,
            device=", ".join(str(ops.device) for ops in self._placement.stages),
            vocab=self.model.vocab,
            context=limits.context,
            parallel=limits.streams,
            drafters=(),
            file_bytes=self.checkpoint.nbytes,
            weight_bytes=weight_bytes(self._stages),
            state_bytes=memory.state_bytes,
            workspace_bytes=memory.workspace_bytes,
            cache_tokens=limits.cache_tokens,
        )


def _cache_tokens(streams: int, context: int) -> int:
    return min(streams * context, 2 * context + streams * _STREAM_TOKENS)
