"""How far each cache type moves a real model's predictions from those of the default cache.

    python benchmarks/cache_types.py --target HuggingFaceTB/SmolLM2-135M-Instruct --device cpu

The text is the start of this repository's LICENSE, unless a file is given.
"""

from dataclasses import replace
from pathlib import Path

import torch
import typer
from torch import Tensor

from lanewise.commands import flags
from lanewise.core.family import tokenizer_of
from lanewise.core.options import CACHE_TYPES, Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.weights.source import open_checkpoint
from lanewise.verify.tracing import scoring, solo

LICENSE = Path(__file__).resolve().parents[1] / "LICENSE"


def logprobs(options: Options, tokens: list[int]) -> Tensor:
    lanes = assemble(replace(options, context=len(tokens) + 1, no_prefix_cache=True))
    (scored,) = solo(lanes, [scoring(tokens)])
    return torch.stack(list(scored.logits.values())).log_softmax(1)


def distance(default: Tensor, got: Tensor) -> str:
    divergence = (default.exp() * (default - got)).sum(1).mean()
    return f"{divergence:.5f} ({(got.argmax(1) == default.argmax(1)).float().mean():.1%})"


@flags.takes_model(context=None, parallel=1, no_drafts=True, cache_type_k=None, cache_type_v=None, **flags.NO_DISK)
def main(options: Options, text: Path = LICENSE, tokens: int = 1024) -> None:
    """Print the mean KL divergence in nats, and how often the likeliest token is the same."""
    tokenizer = options.target and tokenizer_of(open_checkpoint(options.target))
    if not tokenizer:
        raise typer.BadParameter("--target must name a model with a tokenizer")
    ids = tokenizer.encode(" ".join(text.read_text("utf-8").split()))[:tokens]
    default = logprobs(options, ids)
    print("| Type | Keys | Values | Both |\n|---|---|---|---|")
    for name in CACHE_TYPES:
        settings = [
            replace(options, cache_type_k=k, cache_type_v=v) for k, v in ((name, None), (None, name), [name] * 2)
        ]
        print(f"| `{name}` |", *(f"{distance(default, logprobs(setting, ids))} |" for setting in settings), flush=True)


if __name__ == "__main__":
    typer.run(main)
