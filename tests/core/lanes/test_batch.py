import random

import torch

from lanewise.core.kernels.layout import Count
from lanewise.core.lanes.batch import Batch
from lanewise.core.lanes.window import Window
from lanewise.core.memory.pool import Allocation
from lanewise.core.state.limits import Limits

LIMITS = Limits(streams=3, context=512, cache_tokens=512, rows=16, drafts=9, depth=3, outputs=16)
SHAPES = [(1, ()), (4, ()), (1, (0, 1, 2)), (1, (0, 0, 1))]  # certain rows, and the parents of drafts


def batch_of(windows):
    batch = Batch(16, 16, LIMITS, 3, torch.device("cpu"))
    batch.fill(windows)
    return batch


def vectors(batch):
    return {name: vector.tolist() for name, vector in vars(batch.layout).items()}


def test_a_tree_beside_a_prompt_chunk():
    tree, chunk = (
        Window(Allocation(2, 99, length=7, behind=2), [5, 6, 7, 8], [0, 0, 1], 4),
        Window(Allocation(0, 99), [1, 2, 3, 4]),
    )
    batch = batch_of([tree, chunk])
    found = vectors(batch)
    assert found["positions"][:9] == [7, 8, 8, 9, 0, 1, 2, 3, 0]
    assert found["slots"][:9] == [2, 2, 2, 2, 0, 0, 0, 0, -1]
    assert found["notes"][:9] == [0, 1, 2, 3, -1, 4, 5, 6, -1]
    assert found["window_behind"] == [2, 0, 0]
    assert [found["counts"][count] for count in (Count.ROWS, Count.OUTPUTS, Count.LONGEST)] == [8, 4, 10]
    assert batch.fill([tree, chunk]).path(tree, 3).rows == [0, 1, 3]


def test_a_batch_that_is_filled_again_keeps_nothing_of_earlier_rounds():
    rng, reused, shapes = random.Random(0), batch_of([]), []
    for _ in range(200):
        if rng.random() < 0.5:
            shapes = rng.choices(SHAPES, k=rng.randrange(4))
        allocations = [
            Allocation(slot, 512, length=rng.randrange(400), behind=rng.randrange(3))
            for slot in rng.sample(range(3), 3)
        ]
        windows = [
            Window(allocation, rng.choices(range(99), k=certain + len(parents)), parents, 1 + len(parents))
            for allocation, (certain, parents) in zip(allocations, shapes, strict=False)
        ]
        reused.fill(windows)
        assert vectors(reused) == vectors(batch_of(windows))
