"""Random traffic through a small cache and disk, with a drafter's pool beside the target's."""

import random

import pytest

from lanewise.core.memory.disk_cache import DiskCache
from lanewise.core.memory.file_store import FileStore
from lanewise.core.memory.prefix_cache import PrefixCache
from lanewise.core.memory.snapshots import Snapshots
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.scripted import ScriptedDrafter
from lanewise.verify.tracing import Trace, rescheduled, solo
from tests.families.llama.models import tiny_llama
from tests.families.qwen35.drafters import tiny_dflash, tiny_qwen35_mtp
from tests.families.qwen35.models import tiny_qwen35
from tests.support.models import VOCAB, random_tokens

CONTEXT = 384
MOST_ROUNDS = 5000

SETUPS = {
    "dflash": lambda folder: (tiny_qwen35(folder / "target"), tiny_dflash(folder / "drafter"), 4),
    "mtp-alone": lambda folder: (tiny_qwen35_mtp(folder / "target"), None, 1),
    "pages-and-snapshots": lambda folder: (tiny_llama(folder / "target"), tiny_qwen35(folder / "drafter"), 3),
    "pages-and-pages": lambda folder: (tiny_llama(folder / "target"), tiny_llama(folder / "drafter"), 4),
}


@pytest.fixture(scope="module", params=SETUPS)
def loaded(request, tmp_path_factory, device):
    """Room for one full context and no more."""
    target, drafter, parallel = SETUPS[request.param](tmp_path_factory.mktemp("models"))
    options = Options(str(target), drafter=drafter and str(drafter), device=device, context=CONTEXT, parallel=parallel)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lanewise.core.memory.plan.bisect_left", lambda *_, **__: 1)
        return assemble(options)


def asking(rng, known):
    """A next turn, a retry or a branch of what is known, at times up to the end of the context."""
    past = rng.choice(known[-6:])
    start = past[: rng.choice([len(past), len(past), rng.randint(0, len(past)), 64 * rng.randint(0, 4) + 1])]
    more = rng.choices(range(VOCAB), k=rng.choice([0, 0, 1, 9, 9, 70, 70, 140, CONTEXT]) or int(not start))
    prompt = (*start, *more)[: CONTEXT - rng.choice([1, 2, 12])]
    return Request(
        prompt,
        Sampling(rng.getrandbits(32), rng.choice([0, 1]), repetition_penalty=rng.choice([1, 1.2])),
        rng.choice([0, 1, 2, 12, None if len(prompt) > CONTEXT - 20 else 20]),
        draft=rng.random() < 0.7,
        cache=rng.random() < 0.9,
        checkpoints=tuple(rng.randint(1, len(prompt)) for _ in range(rng.randrange(3))),
    )


def served(rng, lanes, requests):
    """Each request arrives in some round, and a third of them are cancelled in a later one."""
    traces = [Trace(request) for request in requests]
    arrivals = [rng.randrange(12) for _ in requests]
    cancels = {index: arrival + rng.randrange(10) for index, arrival in enumerate(arrivals) if rng.random() < 0.3}
    for round_ in range(MOST_ROUNDS):
        for index, request in enumerate(requests):
            if arrivals[index] == round_:
                lanes.submit(index, request)
            if cancels.get(index) == round_:
                lanes.cancel(index)
        for update in lanes.advance():
            found = traces[update.stream_id]
            found.tokens += update.tokens
            found.logprobs += update.logprobs
            found.finish = update.finish
        if round_ >= max(arrivals) and not (lanes.stats().lanes or lanes.stats().waiting):
            break
    assert all(found.finish or index in cancels for index, found in enumerate(traces))
    return traces


@pytest.mark.parametrize("seed", range(2))
def test_every_reply_is_the_fresh_one_and_nothing_is_left_held(loaded, seed, tmp_path):
    rng, hits = random.Random(seed), 0
    known = [tuple(random_tokens(100, seed))]
    drafter = loaded.scheduler.drafters[-1]
    pools = [loaded.runner.pool, drafter.pool]
    snapshot_bytes = sum(pool.snapshot_bytes for pool in pools)
    for start in range(2):  # the second start finds the disk of the first
        file_store = FileStore(tmp_path, rng.choice([2, 64]) << 20)
        disk = DiskCache(file_store, dict(zip(pools, ("target", "drafter"), strict=True)))
        snapshots = rng.choice([1, 3, 8])
        rows, page_bytes = (
            Snapshots(pools, snapshots * snapshot_bytes / 2**30),
            max(map(pools[0].page_bytes, pools[0].allocators)),
        )
        loaded.cache = PrefixCache(pools, rows, disk, offload_bytes=page_bytes * (0, 3, 9, 99)[2 * seed + start])
        for _ in range(3):
            requests = [asking(rng, known) for _ in range(6)]
            fresh = solo(loaded, requests)
            drafters = [ScriptedDrafter([plain.tokens for plain in fresh], VOCAB, seed), drafter]
            lanes = rescheduled(loaded, drafters, rng.choice([64, 150]), cached=True)
            for found, plain in zip(served(rng, lanes, requests), fresh, strict=True):
                count = len((plain if found.finish else found).tokens)
                assert (found.tokens, found.logprobs) == (plain.tokens[:count], plain.logprobs[:count])
                hits += bool(found.finish and found.finish.cached_tokens)
                known.append(found.sequence)
        lanes.close()
        assert (
            sum(file.stat().st_size for file in tmp_path.glob("*.safetensors"))
            == file_store.nbytes
            <= file_store.budget_bytes
        )
        loaded.cache.clear()
        assert loaded.cache.offload.nbytes == 0
        assert len(rows.free) == (snapshots if snapshot_bytes else 0)
        for pool in pools:
            assert (len(pool._free_slots), pool._free_tokens) == (loaded.summary.parallel, CONTEXT)
            assert not any(
                allocator.held_tokens or allocator.shared_tokens(()) for allocator in pool.allocators.values()
            )
    assert hits
