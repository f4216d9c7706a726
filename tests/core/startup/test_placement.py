"""Layers on several devices, and a drafter on another. Without a GPU, both stages are on the CPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

from lanewise.commands import app
from lanewise.core.drafters.network_drafter import NetworkDrafter
from lanewise.core.errors import SetupError
from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.lanes.drafts import walk
from lanewise.core.lanes.window import Window
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.model import matrices_of, weight_bytes
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.startup.fitting import demands_of
from lanewise.core.state.kinds import Pages, Ring
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.families.qwen35.kernels.cpu import CpuKernels
from lanewise.verify.scripted import ScriptedDrafter
from lanewise.verify.tracing import difference, rescheduled, solo, trace
from tests.core.drafters.test_networks import FREE_STEPS, PAIRS
from tests.families.deepseek4.files import random_dspark, write_dspark
from tests.families.deepseek4.models import tiny_deepseek4
from tests.families.laguna import drafters as laguna
from tests.families.laguna.models import tiny_laguna
from tests.families.llama.models import tiny_llama
from tests.families.qwen3.models import tiny_qwen3
from tests.support.models import VOCAB, random_tokens


def with_dspark(folder):
    target = tiny_deepseek4(folder / "target")
    return target, write_dspark(folder / "dspark.gguf", "llama.cpp", random_dspark(target), target)


MAKERS = {name: PAIRS[name] for name in ("dflash", "dflash2", "moe-mtp", "small-model")} | {
    "laguna": lambda folder: (tiny_laguna(folder / "target"), laguna.tiny_dflash(folder, "safetensors")),
    "dspark": with_dspark,
    "tied": lambda folder: (tiny_qwen3(folder / "target", tie_word_embeddings=True), None),
}
REQUESTS = [
    Request(tuple(random_tokens(count, count)), Sampling(count, temperature), 12, ignore_eos=True)
    for count, temperature in ((3, 0), (290, 1))
]


@pytest.fixture(autouse=True)
def uncalibrated(monkeypatch):
    monkeypatch.setattr("lanewise.core.startup.assembly.SHORTEST_CONTEXT", 1 << 30)


@pytest.fixture(scope="module")
def options_of(tmp_path_factory):
    made = {}

    def options_of(name, **more):
        made[name] = target, drafter = made.get(name) or MAKERS[name](tmp_path_factory.mktemp("pair"))
        return Options(str(target), drafter=drafter and str(drafter), **{"context": 384, "parallel": 2} | more)

    return options_of


@pytest.fixture
def here(device):
    return "0" if device == "cuda" else "cpu"


def assert_equal(found, plain):
    assert [difference(*pair) for pair in zip(found, plain, strict=True)] == [None] * len(plain)


def table_bytes(lanes):
    matrices = matrices_of((lanes.runner.stages, getattr(lanes.scheduler.drafters[-1], "network", None)))
    return weight_bytes([matrix for matrix in matrices if matrix.rows == VOCAB])


def assert_the_promise(lanes, plain):
    """Trees and the loaded drafter beside another stream, and then the same resumed."""
    drafters = [ScriptedDrafter([found.tokens for found in plain], VOCAB, 0), *lanes.scheduler.drafters]
    drafted = trace(rescheduled(lanes, drafters, cached=True), REQUESTS, [0, 2])
    assert_equal(drafted, plain)
    assert sum(found.finish.accepted for found in drafted)

    later = [replace(REQUESTS[1], prompt=(*plain[1].sequence, 5))]
    resumed = trace(rescheduled(lanes, lanes.scheduler.drafters, cached=True), later)
    assert_equal(resumed, solo(lanes, later))
    assert resumed[0].finish.cached_tokens > 290


def guesses(lanes, request=REQUESTS[1]):
    """What the loaded network proposes in each round of a reply."""
    drafter, seen = lanes.scheduler.drafters[-1], []

    def propose(depths, prices):
        forests = type(drafter).propose(drafter, depths, FREE_STEPS)
        seen.extend([node.token for node, _ in walk(forest)] for forest in forests.values())
        return {}

    drafter.propose = propose
    trace(rescheduled(lanes, [drafter]), [request])
    del drafter.propose
    return seen


@pytest.mark.parametrize("name", MAKERS)
def test_split_equals_unsplit(options_of, name, device, here):
    whole, split = assemble(options_of(name, device=device)), assemble(options_of(name, target_gpus=f"{here},{here}"))
    if isinstance(whole.scheduler.drafters[-1], NetworkDrafter):
        assert guesses(split) == guesses(whole) != []
    plain = solo(whole, REQUESTS)
    assert_equal(solo(split, REQUESTS), plain)
    assert_the_promise(split, plain)
    assert split.summary.arithmetic == whole.summary.arithmetic
    assert split.summary.state_bytes == whole.summary.state_bytes
    assert table_bytes(split) == table_bytes(whole)  # a device holds each only once


def test_rounds_and_plans_have_notes_for_the_stage_that_lags_most(options_of, monkeypatch):
    def other(name, flag):
        ops = CpuOps()
        ops.device = ops.device if name == "cpu" else torch.device("cpu", 0)
        return ops

    monkeypatch.setattr("lanewise.core.startup.placement.ops_for", other)
    monkeypatch.setattr(CpuKernels, "lag", lambda kernels, delta: 7 * (kernels._ops.device.index == 0))
    runner = assemble(options_of("dflash", target_gpus="0,cpu", target_layer_split="1,1")).runner
    notes = runner.run([Window(runner.pool.open(20), range(20), outputs=1)]).row_map.arrangement.notes
    assert notes == [-1] * 13 + [*range(7)]
    planned = sum(demand(runner.limits).state_bytes for _, demand in demands_of(runner.stages, None))
    tables = 8 * runner.limits.streams * VOCAB  # the sampler's
    assert planned - tables == sum(runner.pool.data_of(kind).nbytes for kind in runner.pool.extents)


def test_devices_that_pad_rounds_differently_give_the_same_bits_and_drafts(options_of, monkeypatch):
    def other(name, flag):
        ops = CpuOps()
        if name != "cpu":
            ops.device, ops.buckets, ops.prompt_rows = torch.device("cpu", int(name[-1])), (5, 20), 256
        return ops

    whole = assemble(options_of("dflash", device="cpu"))
    monkeypatch.setattr("lanewise.core.startup.placement.ops_for", other)
    split = assemble(options_of("dflash", target_gpus="0,cpu,0", target_layer_split="1,2,1", draft_gpu="1"))
    assert len({stage.model.ops for stage in split.runner.stages} | {split.scheduler.drafters[-1].network.ops}) == 3
    assert split.runner.limits.rows == 256
    assert guesses(split) == guesses(whole)
    assert_the_promise(split, solo(whole, REQUESTS))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dflash", "moe-mtp"])
@pytest.mark.parametrize("places", [("0,cpu", None), ("cpu,0", None), ("0", "cpu"), ("cpu", "0")], ids=str)
def test_a_gpu_with_the_cpu_keeps_the_promise_and_stays_near_the_cpu_alone(options_of, name, places):
    mixed = assemble(options_of(name, target_gpus=places[0], draft_gpu=places[1]))
    plain = solo(mixed, REQUESTS)
    assert guesses(mixed)
    assert_the_promise(mixed, plain)
    for got, expected in zip(plain, solo(assemble(options_of(name, device="cpu")), REQUESTS), strict=True):
        ours, theirs = (found.logits[found.request.prompt] for found in (got, expected))
        assert torch.cosine_similarity(ours, theirs, 0) > 0.999


def test_a_split_model_resumes_from_disk(options_of, here, tmp_path):
    options = options_of("dflash", target_gpus=f"{here},{here}", kv_cache_dir=str(tmp_path))
    lanes = assemble(options)
    (first,) = trace(rescheduled(lanes, lanes.scheduler.drafters, cached=True), REQUESTS[1:])
    lanes.close()
    lanes, later = assemble(options), [replace(REQUESTS[1], prompt=(*first.sequence, 5))]
    resumed = trace(rescheduled(lanes, lanes.scheduler.drafters, cached=True), later)
    assert_equal(resumed, solo(lanes, later))
    assert resumed[0].finish.cached_tokens == len(first.sequence) - 1


def test_each_stage_reads_and_holds_only_its_share(tmp_path, monkeypatch):
    path, read, matrix = str(tiny_llama(tmp_path, num_hidden_layers=4)), [], Checkpoint.matrix
    monkeypatch.setattr(Checkpoint, "matrix", lambda own, name, *shape: read.append(name) or matrix(own, name, *shape))
    lanes = assemble(Options(path, target_gpus="cpu,cpu", target_layer_split="1,3", context=64, no_drafts=True))
    first, last = lanes.runner.stages
    assert (first.layers, last.layers) == (range(1), range(1, 4))
    assert {name for name in read if read.count(name) > 1} == {"model.norm.weight"}
    assert not weight_bytes((first.model.output, first.model.blocks[1].ffn_down, last.model.embedding))
    assert [kind.layers for kind in lanes.runner.pool.extents] == [(0,), (1, 2, 3)]


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_commands_take_a_split(options_of, here, ops, command, monkeypatch):
    monkeypatch.setattr("lanewise.bench.ceilings._fastest", lambda work, device: 1.0)
    brief = (
        ["--streams=1", "--rows=2", "--prefill=8", "--repeats=1", "--json"] if command == "bench" else ["--parallel=1"]
    )
    model = ["--target", options_of("tied").target, "--context", "384", "--target-gpus", f"{here},{here}"]
    result = CliRunner().invoke(app, [command, "--tokens=8", *brief, *model])
    assert result.exit_code == 0, result.output
    assert result.stdout.count(ops.hardware) == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"target_gpus": "cpu,"}, "--target-gpus names a device by .* not as ''"),
        ({"target_gpus": "-1"}, "not as '-1'"),
        ({"target_gpus": "cpu,999"}, "--target-gpus cuda:999 cannot be used"),
        ({"draft_gpu": "0,1"}, "--draft-gpu names a device"),
        ({"target_gpus": "cpu,0", "device": "cpu"}, "--device cpu contradicts"),
        ({"target_layer_split": "1,3"}, r"a share for each device of --target-gpus \(1\)"),
        *(({"target_gpus": "cpu,cpu", "target_layer_split": bad}, "positive numbers") for bad in ("1,0", "a", "1,inf")),
        ({"target_gpus": "cpu,cpu", "target_layer_split": "9,1"}, "device 2 .* none of the 2 layers"),
    ],
)
def test_a_bad_placement_is_refused_before_loading(options_of, settings, cause):
    with pytest.raises(SetupError, match=cause):
        assemble(options_of("tied", **settings), pytest.fail)


@pytest.mark.parametrize("name", ["dflash", "moe-mtp", "small-model", "dspark"])
def test_a_drafter_keeps_no_more_than_its_context(options_of, name, device):
    lanes = assemble(options_of(name, device=device, drafter_context=6))
    kept = {kind: own for kind, own in lanes.scheduler.drafters[-1].pool.extents.items() if type(kind) in (Pages, Ring)}
    assert {(type(kind), extent.span) for kind, extent in kept.items()} == {(Ring, 6)}
    assert guesses(lanes)
    assert_the_promise(lanes, solo(lanes, REQUESTS))


def test_a_drafter_sees_its_context_and_nothing_before(tmp_path, device):
    small = partial(tiny_llama, tmp_path / "small", num_hidden_layers=1)
    options = Options(str(tiny_llama(tmp_path / "target")), drafter=str(small()), device=device, context=384)
    held, whole = guesses(assemble(replace(options, drafter_context=6))), guesses(assemble(options))
    assert held == guesses(assemble(replace(options, drafter=str(small(window=6))))) != whole


def test_a_drafter_context_is_refused_where_it_has_no_meaning(options_of):
    with pytest.raises(SetupError, match="--drafter-context needs a drafter"):
        assemble(options_of("tied", device="cpu", drafter_context=6))
    compressing = options_of("dspark").target
    with pytest.raises(SetupError, match=r"--drafter-context does not apply to .* compress"):
        assemble(replace(options_of("tied", device="cpu", drafter_context=6), drafter=compressing))
