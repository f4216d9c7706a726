"""Prefill and decode speed on the CPU, beside llama.cpp on the same file and the same number of threads.

    python benchmarks/beside_llama_cpp.py path/to/llama-bench model.gguf

The engines take turns, so that a change in the machine's load meets both. Lanewise is timed through `Engine`,
sampling included; llama-bench does not sample. To use fewer cores, start this under `taskset`.
"""

import argparse
import json
import random
import statistics
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from lanewise import Engine
from lanewise.core.kernels.cpu.host import physical_cores

PREFILL_TOKENS = 512
DECODE_TOKENS = 128


class Speeds(NamedTuple):
    """In tokens a second, each from an empty context."""

    prefill: float
    decode: float


def time_llama_cpp(llama_bench: Path, model: Path, threads: int) -> Speeds:
    options = {"-m": model, "-t": threads, "-p": PREFILL_TOKENS, "-n": DECODE_TOKENS, "-ngl": 0, "-r": 1, "-o": "json"}
    command = [str(llama_bench), *(str(word) for option in options.items() for word in option)]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise SystemExit(f"llama-bench failed:\n{finished.stderr}")
    prefill, decode = json.loads(finished.stdout)
    return Speeds(prefill["avg_ts"], decode["avg_ts"])


def time_lanewise(engine: Engine, vocab: int) -> Speeds:
    def seconds(prompt_tokens: int, reply_tokens: int) -> float:
        prompt = random.choices(range(vocab), k=prompt_tokens)
        start = time.perf_counter()
        engine.generate(prompt, max_tokens=reply_tokens, temperature=1.0, draft=False, ignore_eos=True)
        return time.perf_counter() - start

    return Speeds(PREFILL_TOKENS / seconds(PREFILL_TOKENS, 1), DECODE_TOKENS / seconds(1, DECODE_TOKENS))


def medians(turns: list[Speeds]) -> Speeds:
    return Speeds(*map(statistics.median, zip(*turns, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--turns", type=int, default=5, help="runs of each engine (default: 5)")
    arguments = parser.parse_args()

    threads, their_turns, our_turns = physical_cores(), [], []
    with Engine(arguments.model, device="cpu", context=2 * PREFILL_TOKENS, parallel=1) as engine:
        vocab = engine.logits([0]).shape[1]
        for _ in range(arguments.turns):
            their_turns.append(time_llama_cpp(arguments.llama_bench, arguments.model, threads))
            our_turns.append(time_lanewise(engine, vocab))

    print(f"{arguments.model.name}, {threads} threads, median tok/s of {arguments.turns} turns")
    print(f"{'':12}{'llama.cpp':>10}{'Lanewise':>10}{'ratio':>8}")
    labels = f"prefill {PREFILL_TOKENS}", f"decode {DECODE_TOKENS}"
    for label, theirs, ours in zip(labels, medians(their_turns), medians(our_turns), strict=True):
        print(f"{label:12}{theirs:10.1f}{ours:10.1f}{ours / theirs:8.2f}")


if __name__ == "__main__":
    main()
