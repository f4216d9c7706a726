import pytest
import torch

pytest.importorskip("triton")


def test_an_eager_replay_refills_taps_and_a_drafters_pair_of_results():
    from lanewise.core.contract.standins import EagerOps
    from lanewise.core.kernels.gpu.launch import Chip

    ops, x = EagerOps(torch.device("cpu"), Chip(ptx=0, processors=1, shared_bytes=0)), torch.zeros(1)
    (logits, taps), replay = ops.record(lambda: (x + 1, {3: x + 2}))
    x += 10
    replay()
    assert (logits.item(), taps[3].item()) == (11, 12)
