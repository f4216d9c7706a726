"""Kernel timings: `pytest benchmarks --device cuda`, or `--device cpu`. Launches are replayed as a round's are."""

from functools import partial

import pytest
import torch

from benchmarks import workloads
from lanewise.bench.ceilings import measure_ceilings
from lanewise.core.messages.request import Sampling
from lanewise.core.weights.formats import FORMATS, Q4_K

PRODUCTS = [*((form, 8) for form in FORMATS), *((Q4_K, rows) for rows in (1, 16, 64, 2048))]
SAMPLINGS = {"plain": Sampling(0), "top_k-top_p": Sampling(0, top_k=20, top_p=0.95), "top_p": Sampling(0, top_p=0.95)}
KERNELS = {
    **{f"matmul-{form.name}-{rows}": partial(workloads.matmul, form=form, rows=rows) for form, rows in PRODUCTS},
    **{f"attention-{context}": partial(workloads.attention, context=context) for context in ("short", "long")},
    **{f"delta_net-{rows}": partial(workloads.delta_net, rows=rows) for rows in (1, 16, 2048)},
    **{f"draw-{name}": partial(workloads.draw, sampling=sampling) for name, sampling in SAMPLINGS.items()},
}
LAUNCHES = {"gpu": 24, "cpu": 1}  # in a replay, at the least, so that its start and its wait count for little
KNOWN_BYTES_PER_S = {"NVIDIA H100 80GB HBM3": 3.0e12}


@pytest.fixture(scope="module")
def bytes_per_s(ops):
    return KNOWN_BYTES_PER_S.get(ops.hardware) or measure_ceilings(ops).bytes_per_s


@pytest.fixture(scope="module")
def prepared(request, ops):
    """The workloads that were chosen, compiled all at once."""
    names = [item.callspec.params["kernel"] for item in request.session.items if "kernel" in item.fixturenames]
    chosen = {name: KERNELS[name](ops) for name in names}
    with ops.compiling():
        for workload in chosen.values():
            workload.launches[0]()
    return chosen


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_launch(benchmark, record_property, ops, prepared, bytes_per_s, kernel):
    workload = prepared.pop(kernel)
    launches = [*workload.launches] * -(-LAUNCHES[ops.kind] // len(workload.launches))

    def work():
        for launch in launches:
            launch()

    def replay_and_wait():
        replay()
        if ops.kind == "gpu":
            torch.cuda.synchronize(ops.device)

    _, replay = ops.record(work)
    benchmark.pedantic(replay_and_wait, rounds=5, warmup_rounds=1)
    if benchmark.enabled:
        seconds = benchmark.stats["min"] / len(launches)
        benchmark.extra_info |= {"launch_us": 1e6 * seconds, "share_of_limit": workload.nbytes / bytes_per_s / seconds}
        for figure in (("kernel", kernel), *benchmark.extra_info.items()):
            record_property(*figure)
