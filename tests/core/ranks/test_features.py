"""Tensor parallelism beside drafters, caches, steering, images and new weights. Followers are threads here."""

import atexit
import gc
import socket
import threading
import time
import weakref
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from lanewise import Engine, RequestError
from lanewise.core.errors import GenerationError, SetupError
from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.model import weight_bytes
from lanewise.core.options import Options
from lanewise.core.ranks import group, watch
from lanewise.core.ranks.board import LOOPBACK, Board
from lanewise.core.startup import follower, meeting, node, placement
from lanewise.core.startup.assembly import assemble
from lanewise.core.weights.cuts import Rank
from lanewise.core.weights.stacks import Place
from lanewise.verify.checks import verify
from lanewise.verify.one_device import unsplit_replies
from lanewise.verify.tracing import rescheduled, solo, trace
from tests.core.startup.test_placement import MAKERS, REQUESTS, assert_equal, assert_the_promise, guesses
from tests.families.gemma4.models import tiny_gemma4
from tests.families.llama.models import tiny_llama
from tests.families.qwen35.models import seeing_qwen35, tiny_qwen35
from tests.families.qwen35.test_images import QUESTION
from tests.support.models import random_tokens
from tests.support.ranks import FollowerThreads, in_threads, split_lanes
from tests.support.scripted_lanes import eventually
from tests.support.steering import unit_vectors, write_control_vector

SMALL = {"context": 384, "parallel": 2}


@pytest.fixture(autouse=True)
def uncalibrated(monkeypatch):
    monkeypatch.setattr("lanewise.core.startup.assembly.SHORTEST_CONTEXT", 1 << 30)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return str(tiny_qwen35(tmp_path_factory.mktemp("hybrid")))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return str(
        tiny_llama(tmp_path_factory.mktemp("llama"), num_attention_heads=15, num_key_value_heads=5, hidden_size=240)
    )


def plain_replies(device, **options):
    return solo(assemble(Options(device=device, **SMALL | options)), REQUESTS)


def engine(target, ranks, device, **options):
    places = {"device": "cpu"} if device == "cpu" else {"target_gpus": [0] * ranks}
    with in_threads() if device == "cpu" else nullcontext():
        return Engine(target, tensor_parallel=ranks, **places, **options)


@pytest.mark.parametrize("pair", sorted(MAKERS.keys() - {"tied"}))
def test_the_first_rank_drafts_as_one_device_does(tmp_path, device, pair):
    target, drafter = MAKERS[pair](tmp_path)
    options = {"target": str(target), "drafter": drafter and str(drafter), **SMALL}
    alone = assemble(Options(device=device, **options))
    with split_lanes(2, device, **options) as lanes:
        assert guesses(lanes) == guesses(alone) != []
        assert_the_promise(lanes, solo(alone, REQUESTS))


@pytest.mark.parametrize("ranks", [2, 4])
def test_five_key_heads_in_a_packed_cache_under_a_control_vector(llama, tmp_path, device, ranks):
    vector = str(write_control_vector(tmp_path / "v.gguf", {1: unit_vectors(1, 240, 0)[0]}))
    options = {"target": llama, "cache_type_k": "q8_0", "cache_type_v": "tq3_0", "control_vector": vector}
    with split_lanes(ranks, device, **SMALL, **options) as lanes:
        assert_the_promise(lanes, plain_replies(device, **options))


def test_prefixes_on_disk_serve_the_same_count_of_ranks_and_harm_no_other(hybrid, tmp_path, device):
    plain, cached = plain_replies(device, target=hybrid)[1], []
    later = replace(REQUESTS[1], prompt=plain.sequence[:-2], max_tokens=2)
    for ranks, request in ((3, replace(REQUESTS[1], max_tokens=9)), (2, later), (3, later)):
        with split_lanes(ranks, device, target=hybrid, kv_cache_dir=str(tmp_path), **SMALL) as lanes:
            (found,) = trace(lanes, [request])
        cached.append(found.finish.cached_tokens)
        assert found.tokens == plain.tokens[len(request.prompt) - 290 :][: request.max_tokens]
    assert_equal([found], [plain])
    assert cached == [0, 0, 298]


def test_pages_that_left_for_the_host_come_back_to_every_rank(llama, device):
    with split_lanes(3, device, target=llama, offload_memory=0.1, **SMALL) as lanes:
        (first,) = trace(lanes, REQUESTS[1:])
        for seed in range(8):
            trace(lanes, [replace(REQUESTS[1], prompt=tuple(random_tokens(370, seed)), max_tokens=1)])
        assert lanes.stats().cache.host_bytes
        later = [replace(REQUESTS[1], prompt=(*first.sequence, 5))]
        assert_equal(resumed := trace(rescheduled(lanes, cached=True), later), solo(lanes, later))
        assert resumed[0].finish.cached_tokens > 290


def test_images_and_scores_are_those_of_one_device(tmp_path, device):
    folder, results = seeing_qwen35(tmp_path), []
    for ranks in (1, 3):
        with engine(folder, ranks, device, context=512, no_drafts=True) as model:
            reply = model.generate(QUESTION, max_tokens=5, ignore_eos=True)
            results.append((reply.logprobs, model.score(random_tokens(200)).logprobs))
    assert results[0] == results[1]


def test_new_weights_reach_every_rank(tmp_path, device):
    old, new = (tiny_llama(tmp_path / str(seed), seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    tensors, tokens = load_file(new / "model.safetensors"), random_tokens(20)
    with engine(new, 1, device, context=64) as fresh, engine(old, 2, device, context=64) as updated:
        with pytest.raises(RequestError, match="shape"):
            updated.update_weights({"model.norm.weight": torch.ones(3)})
        assert updated.logits(tokens).tolist() != fresh.logits(tokens).tolist()
        updated.update_weights(tensors)
        assert updated.logits(tokens).tolist() == fresh.logits(tokens).tolist()
        assert updated.generate(tokens[:2], max_tokens=3).logprobs == fresh.generate(tokens[:2], max_tokens=3).logprobs


def test_each_of_two_ranks_reads_and_holds_little_more_than_half(tmp_path, monkeypatch):
    target = str(tiny_qwen35(tmp_path, gguf=True, vocab_size=1024, linear_num_key_heads=2, linear_num_value_heads=4))
    taken, read = [], Place.read
    monkeypatch.setattr(Place, "read", lambda *given: taken.append(stored := read(*given)) or stored)
    alone = assemble(Options(target, device="cpu", **SMALL))
    whole = sum(stored.data.nbytes for stored in taken)
    taken.clear()
    with split_lanes(2, "cpu", target=target, **SMALL) as lanes:
        assert sum(stored.data.nbytes for stored in taken) / 2 < 0.55 * whole
        assert weight_bytes(lanes.runner.stages) < 0.6 * weight_bytes(alone.runner.stages)
        assert lanes.summary.state_bytes / 2 < 0.55 * alone.summary.state_bytes


def test_verify_compares_the_ranks_with_one_device_and_notices_a_difference(hybrid, monkeypatch):
    options = {"target": hybrid, "context": 128, "parallel": 1}
    unsplit = unsplit_replies(Options(**options, tensor_parallel=2, device="cpu"), 8, lambda line: None)
    with split_lanes(2, "cpu", **options) as lanes:
        result = next(verify(lanes, 8, unsplit))
        assert (result.check, result.rows, result.fault) == ("ranks = one device", 8, None)
        lanes.runner.model.output_norm[0] += 1e-3
        assert "logits after" in next(verify(lanes, 8, unsplit)).fault


def test_verify_loads_no_model_that_the_ranks_would_refuse(tmp_path):
    options, lines = Options(str(tiny_gemma4(tmp_path)), device="cpu", tensor_parallel=2, **SMALL), []
    with pytest.raises(SetupError, match="the gemma4 family does not declare how its tensors split"):
        unsplit_replies(options, 8, lines.append)
    assert not lines


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda options, other: replace(options, target=other), "its model must be that of rank 0, but it has weights"),
        (lambda options, other: replace(options, fa_window=64), "it has --fa-window 64, and rank 0 has the default"),
        (lambda options, other: replace(options, target="gone.gguf"), "gone.gguf: no such file"),
    ],
)
def test_a_rank_that_differs_or_cannot_load_stops_the_start_with_its_cause(hybrid, llama, change, cause):
    with (
        in_threads(lambda options, numbers: FollowerThreads(change(options, llama), numbers)),
        pytest.raises(SetupError, match=f"^rank 1 failed: .*{cause}"),
    ):
        assemble(Options(hybrid, device="cpu", tensor_parallel=2, **SMALL))


def test_a_rank_on_another_kind_of_device_is_refused(hybrid, monkeypatch):
    class Other(CpuOps):
        hardware = "another processor"

    monkeypatch.setattr(follower, "place", lambda *given: replace(placement.place(*given), stages=(Other(1),)))
    with pytest.raises(SetupError, match="its kind of device must be that of rank 0, but it has another processor"):
        split_lanes(2, "cpu", target=hybrid, **SMALL).__enter__()


def test_the_limits_are_those_that_the_poorest_rank_has_room_for(llama, monkeypatch):
    fit = follower.fit
    monkeypatch.setattr(follower, "fit", lambda *given: replace(fit(*given), context=128, cache_tokens=200))
    with split_lanes(2, "cpu", target=llama, parallel=2) as lanes:
        assert (lanes.summary.context, lanes.summary.cache_tokens) == (128, 200)


def test_rounds_that_were_timed_on_one_machine_are_timed_again_on_two(llama, monkeypatch):
    keys = []
    monkeypatch.setattr("lanewise.core.startup.assembly.SHORTEST_CONTEXT", 4)
    monkeypatch.setattr("lanewise.core.startup.assembly.cached_costs", lambda key, time_rounds: keys.append(key))
    with socket.create_server((LOOPBACK, 0)) as unused:
        cluster = {"master_addr": LOOPBACK, "master_port": unused.getsockname()[1]}
    for nnodes in (1, 1, 2):
        with in_threads(lambda options, _: FollowerThreads(replace(options, node_rank=options.nnodes - 1), [1])):
            assemble(Options(llama, device="cpu", tensor_parallel=2, nnodes=nnodes, **cluster, **SMALL)).close()
    assert keys[0] == keys[1] != keys[2]


def test_a_round_that_fails_on_the_leader_ends_the_engine_rather_than_leave_the_ranks_out_of_step(llama, monkeypatch):
    with split_lanes(2, "cpu", target=llama, **SMALL) as lanes:
        monkeypatch.setattr(lanes.runner.graph_runner, "_work", lambda layout: [0] * 2**60)
        with pytest.raises(GenerationError, match="MemoryError"):
            trace(rescheduled(lanes, serving=True), REQUESTS[1:])
        with pytest.raises(GenerationError, match="MemoryError"):
            lanes.stats()


@pytest.mark.parametrize("end", ["close", "exit"])
def test_the_end_outwaits_a_slow_abort_that_needs_the_graphs_gone(llama, end):
    with split_lanes(2, "cpu", target=llama, **SMALL) as lanes:
        ranks, recorded, aborted = lanes.runner.ranks, lanes.runner.graph_runner._recorded, []

        launches = [weakref.ref(launch) for _, launch in recorded.values()]
        (traceback := [*recorded.values()]).append(traceback)

        def abort():
            eventually(lambda: not any(launch() for launch in launches))
            time.sleep(1.5)
            aborted.append(True)

        ranks._transport._groups["cuda"] = SimpleNamespace(abort=abort)
        (at_exit,) = [each for each in list(weakref.finalize._registry) if (each.peek() or [None])[0] is ranks]
        assert recorded
        del traceback
        {"close": lanes.close, "exit": at_exit}[end]()
        assert aborted


def test_the_exit_outwaits_the_abort_of_ranks_that_were_dropped_without_closing(llama, monkeypatch):
    with in_threads():
        lanes = assemble(Options(llama, device="cpu", tensor_parallel=2, **SMALL))
    exiting, aborted, at_exit = threading.Event(), [], []
    lanes.runner.ranks._transport._groups["cuda"] = SimpleNamespace(abort=lambda: aborted.append(exiting.wait(20)))
    monkeypatch.setattr(atexit, "register", lambda *call: at_exit.append(partial(*call)))
    del lanes
    gc.collect()
    exiting.set()
    at_exit[-1]()
    assert aborted == [True]


def test_a_machine_that_is_cut_off_ends_its_ranks(monkeypatch):
    monkeypatch.setattr(node, "_PATIENCE_S", 1)
    mended, killed = threading.Event(), []
    board = SimpleNamespace(read=lambda key: mended.wait(60) and "")
    followers = SimpleNamespace(death=lambda: None, kill=lambda: killed.append(True))
    assert (node._supervise(board, followers, 1), killed) == ("the first rank has not answered for 1 s", [True])
    mended.set()


def test_a_machine_gives_up_on_a_port_that_another_program_has(llama, monkeypatch):
    monkeypatch.setattr(node, "_PATIENCE_S", 0.5)
    monkeypatch.setattr(torch.distributed, "TCPStore", lambda *given, **named: released.wait(20))  # as it awaits a pong
    released = threading.Event()
    with socket.create_server((LOOPBACK, 0)) as other:
        cluster = {"nnodes": 2, "node_rank": 1, "master_addr": LOOPBACK, "master_port": other.getsockname()[1]}
        with pytest.raises(SetupError, match=r"port \d+ has not answered for 0\.5 s; check that"):
            node.run_node(Options(llama, device="cpu", tensor_parallel=2, **cluster), lambda line: None)
    released.set()


def test_a_machine_that_is_stopped_tells_the_leader_even_before_its_ranks_have_come(monkeypatch):
    board, followers = Board.host(LOOPBACK, 0), FollowerThreads(None, [])
    leader = watch.Watch(board, 2, followers, linger=False)
    monkeypatch.setattr(node, "_last_answer", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        node._supervise(Board.reach(LOOPBACK, board.store.port), followers, 1)
    eventually(leader.ended.is_set)
    assert leader.failure == "the machine with --node-rank 1 was stopped"


def test_a_machine_that_is_killed_before_its_ranks_have_come_is_missed(llama, monkeypatch):
    monkeypatch.setattr(watch, "_LOADING_PATIENCE_S", 0.5)
    board = Board.host(LOOPBACK, 0)
    board.post(meeting.SHAPE, [2, 2])
    leader = watch.Watch(board, 2, FollowerThreads(None, []), linger=False)
    cluster = {"nnodes": 2, "node_rank": 1, "master_addr": LOOPBACK, "master_port": board.store.port}
    node._claim(Board.reach(LOOPBACK, board.store.port), Options(llama, tensor_parallel=2, **cluster))
    eventually(leader.ended.is_set)
    assert leader.failure == "rank 1 has not been heard from for 0.5 s"


@pytest.mark.parametrize(("homes", "set_aside"), [(["a", "b"], [1 << 30]), (["a", "a"], [])])
def test_a_rank_leaves_room_for_nccl_only_where_each_has_a_card(homes, set_aside, monkeypatch):
    monkeypatch.setattr(group, "Transport", Mock())
    left = []
    ops = SimpleNamespace(has_card=True, device=None, set_aside=left.append)
    group.Ranks(None, Rank(1, 2), homes, ops, watch.Progress())
    assert left == set_aside


def test_ctrl_c_during_the_start_is_no_failure_for_other_machines_to_report(llama):
    with in_threads(lambda options, numbers: FollowerThreads(options, [])):
        leader = meeting.Leader(Options(llama, tensor_parallel=2))
    with pytest.raises(KeyboardInterrupt), leader:
        raise KeyboardInterrupt
    assert leader._board.read(watch.END) == ""


def test_a_dropped_model_leaves_the_gpus_before_the_followers_start(llama, monkeypatch):
    events, dropped = [], Mock()
    dropped.cycle = dropped
    weakref.finalize(dropped, events.append, "collected")
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("emptied"))
    gc.collect()  # into the oldest generation, as a model is
    del dropped
    with in_threads(lambda options, numbers: events.append("started") or FollowerThreads(options, [])):
        meeting.Leader(Options(llama, tensor_parallel=2))._watch.end()
    assert events == ["collected", "emptied", "started"]


def test_a_host_name_that_stands_for_loopback_is_refused(monkeypatch):
    found = socket.getaddrinfo("127.0.1.1", 0, type=socket.SOCK_STREAM)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *given, **named: found)
    with pytest.raises(SetupError, match=r"--master-addr first stands for 127\.0\.1\.1 here, which no other machine"):
        Board.host("first", 0)


def test_the_drafter_may_lie_on_any_gpu_but_a_followers(monkeypatch):
    monkeypatch.setattr(placement, "usable_device", lambda name, flag: torch.device(name))
    options = Options("model", device="cuda:0", tensor_parallel=2)
    for allowed in ("0", "2", "cpu"):
        placement.check_devices(replace(options, draft_gpu=allowed))
    with pytest.raises(SetupError, match="--draft-gpu cuda:1 is the GPU of rank 1"):
        placement.check_devices(replace(options, draft_gpu="1"))


@pytest.mark.parametrize(
    ("beats", "loading", "cause"),
    [
        (lambda tick: (9, 5), False, "rank 1 has not been heard from for 6 s"),
        (lambda tick: (tick, 4), False, "rank 1 has kept the others waiting for 6 s"),
        (lambda tick: (tick, 5), False, None),
        (lambda tick: (tick, tick // 20 - 99), False, None),
        (lambda tick: (tick // 80, 4), True, None),
    ],
)
def test_a_hang_is_silence_or_standing_still_behind_the_others(beats, loading, cause):
    pulse, found = watch.Heartbeat(1), None
    for tick in range(1, 8 * 4 if cause else 400):
        found = found or pulse.hear(*beats(tick), 5, loading)
    assert found == cause


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tensor_parallel": 0}, "--tensor-parallel must be at least 1"),
        ({"tensor_parallel": 1000}, "--tensor-parallel must be at most 64"),
        ({"tensor_parallel": 3, "nnodes": 2}, "must be a multiple of --nnodes 2"),
        ({"tensor_parallel": 2, "nnodes": 2}, "needs --master-addr"),
        ({"tensor_parallel": 2, "nnodes": 2, "master_addr": "0.0.0.0"}, "needs --master-addr"),
        ({"tensor_parallel": 2, "node_rank": 1}, "--node-rank 1 must be below --nnodes 1"),
        ({"tensor_parallel": 2, "master_port": 70000}, "--master-port must be from 1 to 65535"),
        ({"tensor_parallel": 2, "target_layer_split": "1,2"}, "cannot go with --target-layer-split"),
        ({"tensor_parallel": 2, "target_gpus": "cpu"}, r"must name a device for each rank on this machine \(2\)"),
        ({"tensor_parallel": 2, "target_gpus": "cpu,63"}, "--target-gpus cuda:63 cannot be used"),
    ],
)
def test_wrong_options_are_refused_before_any_rank_starts(llama, options, cause):
    with in_threads(None), pytest.raises(SetupError, match=cause):
        assemble(Options(llama, **options))
