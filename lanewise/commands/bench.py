"""`lanewise bench`: how fast a model runs here."""

import json
import sys
from typing import Annotated

import typer

from lanewise.commands import flags
from lanewise.core.errors import SetupError
from lanewise.core.options import Options


def bench(
    target: flags.Target = None,
    synthetic: flags.Synthetic = None,
    device: flags.Device = "auto",
    context: flags.Context = None,
    streams: Annotated[str, typer.Option(help="Stream counts to decode with.", metavar="N,...")] = "1,8",
    rows: Annotated[str, typer.Option(help="Round widths to time.", metavar="N,...")] = "1,8,16,64",
    prefill: Annotated[str, typer.Option(help="Prompt lengths to time.", metavar="N,...")] = "2048",
    tokens: Annotated[int, typer.Option(help="Tokens that each stream decodes.", metavar="N", min=1)] = 64,
    depth: Annotated[int, typer.Option(help="Tokens of context before them.", metavar="N", min=1)] = 128,
    repeats: Annotated[int, typer.Option(help="Runs to take the median of.", metavar="N", min=1)] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Measure decoding, the cost of rounds, prefill and memory, with drafts off and sampling included."""
    counts = _counts("--streams", streams), _counts("--rows", rows), _counts("--prefill", prefill)
    options = Options(target, synthetic, device=device, context=context, parallel=max(*counts[0], 8))

    from rich.console import Console

    from lanewise.bench.report import Suite, as_tables, measure

    figures = measure(options, Suite(*counts, tokens, depth, repeats), lambda line: print(line, file=sys.stderr))
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        Console(markup=False, highlight=False).print(as_tables(figures))


def _counts(flag: str, text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise SetupError(f"{flag} must be positive integers with commas between them, not {text!r}")
    return [int(part) for part in parts]
