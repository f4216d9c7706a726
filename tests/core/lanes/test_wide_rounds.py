from unittest.mock import patch

import pytest

from lanewise import Engine
from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.lanes.graph_runner import GraphRunner
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.tracing import difference, rescheduled, trace
from tests.families.qwen35.drafters import tiny_dflash
from tests.families.qwen35.models import MOE, seeing_qwen35, tiny_qwen35
from tests.support.images import asking, noise
from tests.support.models import random_tokens


@pytest.fixture(scope="module")
def lanes(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("pair")
    target, drafter = tiny_qwen35(folder / "target", **MOE), tiny_dflash(folder / "drafter")
    with patch.object(CpuOps, "wide_buckets", (64, 96)):
        return assemble(Options(str(target), drafter=str(drafter), device=device, context=1100, parallel=10))


@pytest.mark.parametrize(
    ("streams", "short_by", "recorded"), [(1, 0, True), (1, 23, True), (8, 7, True), (9, 0, False)]
)
def test_a_wide_round_with_few_outputs_is_replayed_and_has_the_bits_of_narrow_ones(lanes, streams, short_by, recorded):
    graph_runner = lanes.runner.graph_runner
    size = (graph_runner._wide[0] - short_by) // streams
    requests = [Request(tuple(random_tokens(size, seed)), Sampling(seed), 3) for seed in range(streams)]
    narrow = [trace(rescheduled(lanes, rows=16), [request])[0] for request in requests]
    with patch.object(graph_runner, "_batch", wraps=graph_runner._batch) as unrecorded:
        wide = trace(rescheduled(lanes, lanes.scheduler.drafters), requests)
    assert [difference(*pair) for pair in zip(wide, narrow, strict=True)] == [None] * streams
    assert (streams * size not in [call.args[0] for call in unrecorded.call_args_list]) == recorded


def test_split_layers_see_images_and_score_in_wide_recordings_as_in_other_rounds(tmp_path, monkeypatch):
    folder, question = seeing_qwen35(tmp_path), asking("Look:", noise(333, 150), "What?")

    def results(wide):
        monkeypatch.setattr(CpuOps, "wide_buckets", wide)
        with (
            Engine(folder, target_gpus=["cpu"] * 2, context=512, parallel=1, no_drafts=True) as engine,
            patch.object(GraphRunner, "_batch", autospec=True, side_effect=GraphRunner._batch) as unrecorded,
        ):
            reply = engine.generate(question, max_tokens=3, ignore_eos=True, seed=0)
            return reply.logprobs, engine.score(random_tokens(70)).logprobs, unrecorded.called

    assert (*results(())[:2], False) == results((96, 256))
