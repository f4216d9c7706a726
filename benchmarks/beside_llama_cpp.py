"""Prefill and decode speed beside llama.cpp, on the same files and the same device.

    python benchmarks/beside_llama_cpp.py path/to/llama-bench model.gguf ... --device cuda --csv results.csv

The engines take turns, so that a change in the machine's load meets both. Lanewise is timed through `Engine`, with
sampling and its prefix cache; llama-bench does neither. To use fewer cores, start this under `taskset`.
"""

import argparse
import csv
import json
import random
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from lanewise import Engine
from lanewise.core.kernels.devices import ops_for
from lanewise.core.kernels.threads import default_threads

DECODE_TOKENS = 128
COLUMNS = "hardware", "model", "work", "llama.cpp", "Lanewise"

Speeds = list[float]  # tokens a second, from an empty context: for each prompt, then for decoding


def time_llama_cpp(llama_bench: Path, model: Path, device: str, prompts: Sequence[int], repeats: int) -> Speeds:
    options = {"-m": model, "-t": default_threads(), "-p": ",".join(map(str, prompts)), "-n": DECODE_TOKENS}
    options |= {"-r": repeats, "-o": "json"} | ({"-ngl": 0} if device == "cpu" else {"-fa": 1, "-ub": 2048})
    command = [str(llama_bench), *(str(word) for option in options.items() for word in option)]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise SystemExit(f"llama-bench failed:\n{finished.stderr}")
    return [median(test["samples_ts"]) for test in json.loads(finished.stdout)]


def time_lanewise(engine: Engine, prompts: Sequence[int], repeats: int) -> Speeds:
    vocab = engine.logits([0]).shape[1]

    def speed(prompt_tokens: int, reply_tokens: int) -> float:
        prompt = random.choices(range(vocab), k=prompt_tokens)
        start = time.perf_counter()
        engine.generate(prompt, max_tokens=reply_tokens, temperature=1.0, draft=False, ignore_eos=True)
        return max(prompt_tokens, reply_tokens) / (time.perf_counter() - start)

    works = [*((tokens, 1) for tokens in prompts), (1, DECODE_TOKENS)]
    return [median(speed(*work) for _ in range(repeats)) for work in works]


def compare(model: Path, arguments: argparse.Namespace) -> Iterator[tuple[str, float, float]]:
    """Each piece of work, with the median speeds of llama.cpp and of Lanewise."""
    prompts, repeats, theirs, ours = arguments.prefill, arguments.repeats, [], []
    with Engine(model, device=arguments.device, context=2 * max(*prompts, DECODE_TOKENS), parallel=1) as engine:
        for _ in range(arguments.turns):
            theirs.append(time_llama_cpp(arguments.llama_bench, model, arguments.device, prompts, repeats))
            ours.append(time_lanewise(engine, prompts, repeats))
    for index, work in enumerate([*(f"prefill {tokens}" for tokens in prompts), f"decode {DECODE_TOKENS}"]):
        yield work, median(turn[index] for turn in theirs), median(turn[index] for turn in ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--prefill", type=int, nargs="+", default=[512], help="lengths of prompts (default: 512)")
    parser.add_argument("--turns", type=int, default=5, help="of each engine (default: 5)")
    parser.add_argument("--repeats", type=int, default=1, help="within a turn (default: 1)")
    parser.add_argument("--csv", type=Path, help="add the results to this file, for plot_beside.py")
    arguments = parser.parse_args()

    hardware = ops_for(arguments.device).hardware
    print(f"{hardware}, median tok/s\n{'':48}{'llama.cpp':>10}{'Lanewise':>10}{'ratio':>8}")
    for model in arguments.models:
        for work, theirs, ours in compare(model, arguments):
            print(f"{model.stem:34}{work:14}{theirs:10.1f}{ours:10.1f}{ours / theirs:8.2f}", flush=True)
            if arguments.csv:
                with arguments.csv.open("a", newline="") as file:
                    row = hardware, model.stem, work, f"{theirs:.1f}", f"{ours:.1f}"
                    csv.writer(file, lineterminator="\n").writerows([row] if file.tell() else [COLUMNS, row])


if __name__ == "__main__":
    main()
