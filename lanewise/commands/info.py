"""`lanewise info`: what a model is, and the memory that it takes here."""

from __future__ import annotations

import math
from collections import Counter
from typing import TYPE_CHECKING

from lanewise.commands import flags
from lanewise.commands.terminal import load
from lanewise.core.options import Options

if TYPE_CHECKING:
    from lanewise.core.messages.summary import Summary
    from lanewise.core.text.tokenizer import Tokenizer
    from lanewise.core.weights.checkpoint import Checkpoint


@flags.takes_model(**flags.NO_DISK)
def info(options: Options) -> None:
    """Describe a model, then load it and show its memory plan and what its rounds cost."""
    if options.target is not None:
        from lanewise.core.startup.preflight import preflight
        from lanewise.core.weights.source import open_checkpoint

        preflight(options)
        _print(
            "File", _file(open_checkpoint(options.target))
        )  # first, since it is worth having if the model will not load
    with load(options) as client:
        _print("Model", _model(client.summary, client.tokenizer))
        _print(f"Memory on {client.summary.device}", _memory(client.summary))
        if client.summary.costs:
            _print("Round costs in ms, as rows: time", client.summary.costs.lines())


def _file(checkpoint: Checkpoint) -> dict[str, str]:
    tensors, weights = Counter[str](), Counter[str]()
    for tensor in checkpoint.tensors.values():
        tensors[tensor.format.name] += 1
        weights[tensor.format.name] += math.prod(tensor.shape)
    return {
        "format": "GGUF" if checkpoint.dialect == "gguf" else "safetensors",
        "architecture": checkpoint.architecture,
        "size": _size(checkpoint.nbytes),
        "parameters": f"{weights.total():,}",
        **{
            name: f"{tensors[name]} tensors, {n / weights.total():.1%} of parameters"
            for name, n in weights.most_common()
        },
    }


def _model(summary: Summary, tokenizer: Tokenizer | None) -> dict[str, str]:
    return {
        "name": summary.name,
        "family": summary.family,
        "vocabulary": f"{summary.vocab:,} tokens" + ("" if tokenizer else ", no tokenizer"),
        "chat template": "yes" if tokenizer and tokenizer.chat_template else "no",
        "images": "yes" if summary.images else "no",
        "context": f"{summary.context:,} tokens",
        "streams": str(summary.parallel),
        "drafters": ", ".join(summary.drafters) or "none",
    }


def _memory(summary: Summary) -> dict[str, str]:
    return {
        "weights": _size(summary.weight_bytes),
        "state": f"{_size(summary.state_bytes)}, for {summary.cache_tokens:,} tokens",
        "workspace": _size(summary.workspace_bytes),
        "total": _size(summary.weight_bytes + summary.state_bytes + summary.workspace_bytes),
    }


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"


def _print(title: str, facts: dict[str, str]) -> None:
    print(title, *(f"  {name:<15}{value}" for name, value in facts.items()), sep="\n", flush=True)
