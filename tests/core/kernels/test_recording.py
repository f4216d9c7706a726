import gc

import pytest
import torch


@pytest.mark.gpu
def test_a_capture_survives_an_old_graph_becoming_garbage(ops):
    x, calls = torch.ones(2, 128, device=ops.device), []
    held = [[ops.record(lambda: ops.operand(x))]]
    held[0].append(held[0])  # a cycle, so that only the collector can free it

    def work():
        if torch.cuda.is_current_stream_capturing():
            held.clear()
            calls.append([[] for _ in range(300_000)])  # enough to start a collection
        return ops.operand(x)

    operand, replay = ops.record(work)
    replay()
    assert torch.equal(operand.values, ops.operand(x).values)
    assert calls
    assert gc.isenabled()
