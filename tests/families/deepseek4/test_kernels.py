"""What the contract's short streams leave out: rows deep in a context, and the kernels together in a whole model."""

import pytest
import torch

from lanewise.core.contract.cases import values_of
from lanewise.core.kernels.devices import ops_for
from lanewise.core.lanes.batch import Batch
from lanewise.core.lanes.window import Window
from lanewise.core.memory.pool import Allocation
from lanewise.core.state.kinds import PAGE, Pool
from lanewise.core.weights.source import open_checkpoint
from lanewise.families.deepseek4.kernels import kernels_for, reference
from lanewise.families.deepseek4.kernels.codecs import Codec
from lanewise.families.deepseek4.kernels.interface import Attending, Compressed, Head
from lanewise.families.deepseek4.loader import load
from tests.support.models import random_tokens
from tests.support.networks import LIMITS, Stage, assert_close

pytestmark = [pytest.mark.interpreter, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # padding holds anything

SIZE, RATIO = 128, 4


@pytest.fixture(autouse=True)
def a_slab_for_each_row(ops, monkeypatch):
    if ops.kind == "gpu":
        for module in ("indexer", "attention"):
            monkeypatch.setattr(f"lanewise.families.deepseek4.kernels.gpu.{module}.PARTIAL_BYTES", 1)


def integers(seed, *shape):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(seed)).float()


def deep_round(ops, keys, counts):
    """A row for each stream, whose blocks are the first so many keys, in pages that lie backwards."""
    pages = torch.nn.functional.pad(keys, (0, 0, 0, -len(keys) % PAGE), value=torch.nan).view(-1, PAGE, keys.shape[1])
    table = (torch.arange(len(pages), dtype=torch.int32).flip(0) * PAGE).repeat(len(counts), 1)
    batch = Batch(len(counts), 0, LIMITS, 0, ops.device)
    batch.fill([Window(Allocation(slot, 0, length=RATIO * count), [0]) for slot, count in enumerate(counts)])
    return Pool(pages.flip(0).flatten(0, 1), 0, 0, table.to(ops.device)), batch.layout


def unturned(ops, codec):
    return Head(codec, torch.zeros(32, device=ops.device))


def entries_of(ops, x, codec):
    if not codec.bits:
        return x.reshape(-1, SIZE).to(ops.device, ops.cache_type)
    position = torch.zeros(1, dtype=torch.int32, device=ops.device)
    return kernels_for(ops).turn(x.view(1, -1).to(ops.device), unturned(ops, codec), position)


@pytest.mark.parametrize(("codec", "most", "count"), [(Codec(SIZE), 4200, 512), (Codec(SIZE, SIZE, 4), 70, 9)])
def test_the_best_blocks_are_found_across_pages_and_chunks(ops, codec, most, count):
    counts, keys, queries, weights = (
        [7, most],
        integers(0, most, SIZE),
        integers(1, 2, 3, SIZE),
        integers(2, 2, 3) + 0.5,
    )
    pool, layout = deep_round(ops, entries_of(ops, keys, codec), counts)
    own = entries_of(ops, queries, codec), weights.to(ops.device)
    chosen = kernels_for(ops).select(*own, codec, Compressed(pool, RATIO), count, layout)

    queries, keys = (reference.stored(x, codec) for x in (queries, keys))
    seen = torch.arange(most) < torch.tensor(counts)[:, None]
    assert chosen.tolist() == reference.select(queries, weights, keys, seen, count).tolist()


@pytest.mark.parametrize(("codec", "most"), [(Codec(SIZE), 2100), (Codec(SIZE, 64, 8), 130)])
def test_attention_merges_all_the_parts_of_a_long_context(ops, codec, most):
    counts, keys, queries, sinks = [1, most], integers(0, most, SIZE), integers(1, 2, 2, SIZE), torch.ones(2)
    entries, attending = entries_of(ops, keys, codec), Attending(unturned(ops, codec), sinks.to(ops.device), groups=1)
    pool, layout = deep_round(ops, entries, counts)
    window = Pool(entries[:1].repeat(2, 1), 2, 1, pool.table)  # a row sees only itself there, as the first key
    own = entries_of(ops, queries, Codec(SIZE))
    out = kernels_for(ops).attend(own, attending, window, Compressed(pool, RATIO), layout)

    keys = reference.stored(torch.cat([keys[:1], keys]), codec)
    seen = torch.arange(1 + most) <= torch.tensor(counts)[:, None]
    expected = reference.weighted(reference.attention_weights(queries, keys, sinks, seen), keys, seen)
    torch.testing.assert_close(values_of(out).cpu().double(), expected.flatten(1), rtol=2**-10, atol=2**-11)


def test_a_whole_model_on_a_gpu_agrees_with_the_cpu_where_blocks_of_both_ratios_end(ops, tiny):
    """Both start from the state that the CPU made of the tokens before."""
    if ops.kind == "cpu":
        pytest.skip("compares another back end with this one")
    models, tokens = [load(open_checkpoint(str(tiny)), own) for own in (ops_for("cpu"), ops)], random_tokens(129)
    stages = [Stage(model.ops, model.state) for model in models]
    allocations = [stage.allocation() for stage in stages]

    def logits_of(model, stage, window):
        layout = stage.lay_out(window)
        x = model.embed(layout)
        for index in range(len(model.blocks)):
            x = model.layer(index, x, layout, stage.pools)
        return model.head(x)[: len(window.tokens)].cpu()

    logits_of(models[0], stages[0], Window(allocations[0], tokens[:126]))
    stages[1].lay_out(Window(allocations[1], tokens[:126]))
    for stage in stages:
        stage.commit()
    for made, copy in zip(*(stage.pools.values() for stage in stages), strict=True):
        copy.data.copy_(made.data)
    expected, got = map(logits_of, models, stages, [Window(allocation, tokens[126:]) for allocation in allocations])
    assert_close(ops, got, expected)
