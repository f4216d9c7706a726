"""`lanewise verify`: whether the promise holds for this model on this device."""

from typing import Annotated

import typer

from lanewise.commands import flags
from lanewise.commands.terminal import note
from lanewise.core.options import Options


def verify(
    target: flags.Target = None,
    synthetic: flags.Synthetic = None,
    drafter: flags.Drafter = None,
    device: flags.Device = "auto",
    context: flags.Context = None,
    parallel: flags.Parallel = 8,
    no_drafts: flags.NoDrafts = False,
    tokens: Annotated[int, typer.Option(help="Tokens in each reply.", metavar="N", min=8)] = 20,
) -> None:
    """Check that drafts, other streams and prefill leave every bit of the logits alone, and print a receipt."""
    options = Options(
        target, synthetic, drafter, device=device, context=context, parallel=parallel, no_drafts=no_drafts
    )

    from lanewise.core.assembly import assemble
    from lanewise.verify import checks, receipt

    lanes, results = assemble(options, note), []
    print(*receipt.heading(lanes.summary, random_weights=synthetic is not None), sep="\n", flush=True)
    for result in checks.verify(lanes, tokens):
        print(receipt.line(result), flush=True)
        results.append(result)
    print("", receipt.verdict(results), sep="\n")
    if any(result.fault for result in results):
        raise typer.Exit(1)
