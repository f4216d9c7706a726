"""Runs of train-drafter whose time is counted in looks at a clock, and a target whose replies can be learned."""

import json
from functools import partial
from itertools import count
from pathlib import Path
from threading import Event

import torch
from safetensors.torch import load_file, save_file

from lanewise.core.options import Options
from lanewise.training.run import Job, Outcome, train
from lanewise.training.session import Surroundings
from tests.families.llama.models import tiny_llama

CYCLE = 48


def ticking():
    """A clock on which each round and each step takes a second."""
    return partial(next, map(float, count()))


def run(target, out, ticks, device="cpu", *, lines=None, stop=None, clock=None, prompts=None, origin=None, **options):
    options = Options(str(target), device=device, **{"parallel": 4, "context": 48} | options)
    surroundings = Surroundings(clock or ticking(), ([] if lines is None else lines).append, stop or Event())
    outcome: Outcome = train(Job(options, out, ticks, prompts, origin and str(origin)), surroundings)
    return outcome


def cycling_target(folder: Path) -> Path:
    """Its layers add next to nothing, and its head answers each token with the next of one shuffled cycle."""
    file = tiny_llama(folder, vocab_size=CYCLE, hidden_size=64, intermediate_size=64) / "model.safetensors"
    tensors, order = load_file(file), torch.randperm(CYCLE, generator=torch.Generator().manual_seed(0))
    for name, values in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            values *= 0.05
    tensors["lm_head.weight"][order.roll(-1)] = tensors["model.embed_tokens.weight"][order] / 2
    save_file(tensors, file)
    return folder


def config_of(folder: Path) -> dict:
    return json.loads((folder / "config.json").read_text())


def contents(folder: Path) -> dict[str, bytes]:
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
