"""`lanewise perplexity`: what a quantised file or a cache type costs in quality."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lanewise.commands import flags
from lanewise.commands.prompt_file import read_prompt
from lanewise.commands.terminal import note
from lanewise.core.errors import RequestError, SetupError
from lanewise.core.options import Options
from lanewise.core.startup.short_names import resolved
from lanewise.core.startup.steering_options import unsteered

if TYPE_CHECKING:
    from lanewise.core.text.tokenizer import Tokenizer

_CONTEXT = 2048  # by default, so that figures do not follow the memory that happens to be free
_MOST_MIB = 16  # tokenising takes some hundred bytes for each character
_FIXED = flags.left_at_defaults("draft", "synthetic", "budget", "snapshot", "offload", "kv_cache", "prefill")
_FIXED |= flags.TEXT_ONLY | {"parallel": 1, "no_drafts": True, "no_prefix_cache": True, "chat_template_file": None}
_WINDOW = flags.counts(context=f"Tokens in a window. By default {_CONTEXT:,}, or the model's own context if less.")


@flags.takes_model(_WINDOW, optional=False, **_FIXED)
def perplexity(
    options: Options,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The text to score.")],
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A model to compare with. It runs with the default cache.")
    ] = None,
    tokens: Annotated[int | None, typer.Option(metavar="N", min=2, help="Read only the text's first N tokens.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
) -> None:
    """Measure a model's perplexity on a text, and its KL divergence from a reference."""
    if os.path.isfile(own := os.path.expanduser(file)) and os.path.getsize(own) > _MOST_MIB << 20:
        raise RequestError("file", f"{file} is larger than {_MOST_MIB} MiB; give a part of it")
    text = read_prompt(file)

    from lanewise.api.progress import with_progress
    from lanewise.core.startup.assembly import assemble
    from lanewise.core.startup.preflight import trained_context
    from lanewise.perplexity import Measurement, windows_of

    models = [options] if reference is None else [options, _as_reference(options, reference)]
    tokenizers = [_tokenizer(each) for each in models]
    ids, *others = (tokenizer.encode(text, special_tokens=False)[:tokens] for tokenizer in tokenizers)
    if others not in ([], [ids]):
        raise SetupError(f"--reference {reference} has another vocabulary: it cuts {file} into other tokens")
    context = options.context or min(_CONTEXT, *map(trained_context, models))
    if not (windows := windows_of(ids, tokenizers[0].bos, context)):
        raise RequestError("file", f"{file} has no token to score: it is empty, or nearly")
    model, *rest = (assemble(replace(each, context=context), note) for each in models)
    if rest and (vocab := rest[0].summary.vocab) != model.summary.vocab:
        raise SetupError(f"--reference {reference} has {vocab} tokens, but the target has {model.summary.vocab}")

    measurement = Measurement()
    for window in with_progress(windows, len(windows), "Scoring"):
        measurement.add(window, model, rest[0] if rest else None)
    figures = {"context": context, **measurement.figures()}
    print(json.dumps(figures, indent=2) if as_json else _lines(figures))


def _as_reference(options: Options, name: str) -> Options:
    """On the target's devices, without steering and the savings that change replies."""
    exact = replace(options, cache_type_k=None, cache_type_v=None, cache_rounding=False, fa_window=0)
    return resolved(replace(unsteered(exact), target=name))


def _tokenizer(options: Options) -> "Tokenizer":
    from lanewise.core.family import tokenizer_of
    from lanewise.core.startup.preflight import download
    from lanewise.core.weights.source import open_checkpoint

    download(options)
    if (tokenizer := tokenizer_of(open_checkpoint(options.target or ""))) is None:
        raise SetupError(f"perplexity needs a tokenizer, and {options.target} has none")
    return tokenizer


def _lines(figures: Mapping[str, float]) -> str:
    lines = [
        "Tokens          {tokens:,}, in windows of {context:,}",
        "Perplexity      {perplexity:.4f} +/- {perplexity_error:.4f}",
        "Reference's     {reference_perplexity:.4f} +/- {reference_perplexity_error:.4f}",
        "KL divergence   {kl_divergence:.6f} +/- {kl_divergence_error:.6f}; 99th percentile {kl_divergence_p99:.6f}",
        "Same top token  {same_top_token:.2%}",
    ]
    return "\n".join(lines if "kl_divergence" in figures else lines[:2]).format_map(figures)
