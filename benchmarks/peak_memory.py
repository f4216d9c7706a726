"""The true peak of GPU memory, as the driver counts it, while one stream fills its context. Needs nvidia-ml-py.

    python benchmarks/peak_memory.py --synthetic qwen35-27b --gpu-memory 22 --context 32768

Figures are in GiB, for all GPUs together; "outside" is what the driver counts beyond torch's allocator at the end of a
step: contexts, kernels and graphs. Where it does not tell processes apart, nothing else may start or stop meanwhile.
"""

import importlib
import os
import threading
import time
from collections.abc import Callable
from typing import Annotated

import torch
import typer

from lanewise.bench.workloads import Workloads, advance
from lanewise.commands import flags
from lanewise.core.memory.plan import gib
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble

SAMPLE_S = 0.004
_COLUMNS = "{:11.2f}  {:13.2f}  {:14.2f}  {:9.2f}  {:7.2f}  {}"


class Watch:
    """Prints a line for each step as it ends."""

    def __init__(self) -> None:
        self._nvml = importlib.import_module("pynvml")
        self._nvml.nvmlInit()
        self._cards = [self._nvml.nvmlDeviceGetHandleByIndex(n) for n in range(self._nvml.nvmlDeviceGetCount())]
        self._before, self._step = self._used_by_all(), "Starting"
        self._step_peak = self.peak = 0
        print("driver peak  reserved peak  allocated peak  allocated  outside  step")
        threading.Thread(target=self._sample, daemon=True).start()

    def step(self, name: str) -> None:
        now = self._used()
        peak, self._step_peak = max(self._step_peak, now), 0
        self.peak = max(self.peak, peak)
        counts = torch.cuda.max_memory_reserved, torch.cuda.max_memory_allocated, torch.cuda.memory_allocated
        figures = peak, *map(_total, counts), now - _total(torch.cuda.memory_reserved)
        print(_COLUMNS.format(*(count / 2**30 for count in figures), self._step), flush=True)
        for index in _gpus():
            torch.cuda.reset_peak_memory_stats(index)
        self._step = name

    def _used(self) -> int:
        processes = (each for card in self._cards for each in self._nvml.nvmlDeviceGetComputeRunningProcesses(card))
        own = sum(process.usedGpuMemory or 0 for process in processes if process.pid == os.getpid())
        return own if own or not _gpus() else self._used_by_all() - self._before

    def _used_by_all(self) -> int:
        return sum(self._nvml.nvmlDeviceGetMemoryInfo(card).used for card in self._cards)

    def _sample(self) -> None:
        while True:
            used = self._used()
            self._step_peak = max(self._step_peak, used)
            time.sleep(SAMPLE_S)


def _gpus() -> list[int]:
    return [index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(index)]


def _total(count: Callable[[int], int]) -> int:
    return sum(map(count, _gpus()))


@flags.takes_model(**flags.NO_DISK)
def main(
    options: Options,
    prefill: Annotated[int | None, typer.Option(min=1, help="Tokens of the prompt; by default, all that fit.")] = None,
    tokens: Annotated[int, typer.Option(min=2, help="Tokens of the reply.")] = 128,
) -> None:
    """Load, read one prompt and decode its reply."""
    watch = Watch()
    lanes = assemble(options, watch.step)
    summary, prompt = lanes.summary, prefill or lanes.summary.context - tokens
    request = Workloads(lanes, 1).request(prompt, tokens, draft=True)
    request.check(summary.vocab, summary.context)

    watch.step("Prefill")
    lanes.submit(0, request)
    start = time.perf_counter()
    while not any(update.tokens for update in advance(lanes)):
        pass
    prefill_s = time.perf_counter() - start

    watch.step("Decode")
    start, decoded = time.perf_counter(), 0
    while lanes.busy:
        decoded += sum(len(update.tokens) for update in advance(lanes))
    decode_s = time.perf_counter() - start
    watch.step("")

    sizes = summary.weight_bytes, summary.state_bytes, summary.workspace_bytes
    print(
        "Planned: {} of weights, {} of state, {} of workspace".format(*map(gib, sizes)), f"under {lanes.runner.limits}"
    )
    print(f"Prefill of {prompt:,}: {prompt / prefill_s:,.0f} tok/s. Decode: {decoded / decode_s:.1f} tok/s")
    print(f"True peak: {gib(watch.peak)}")


if __name__ == "__main__":
    typer.run(main)
