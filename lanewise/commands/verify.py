"""`lanewise verify`: whether the promise holds for this model on this device."""

from typing import Annotated

import typer

from lanewise.commands import flags
from lanewise.commands.terminal import note
from lanewise.core.options import Options


@flags.takes_model(**flags.NO_DISK)
def verify(
    options: Options,
    tokens: Annotated[int, typer.Option(help="Tokens in each reply.", metavar="N", min=8)] = 20,
) -> None:
    """Check that drafts, other streams and prefill leave every bit of the logits alone, and print a receipt."""

    from lanewise.core.startup.assembly import assemble
    from lanewise.verify import checks, receipt

    lanes, results = assemble(options, note), []
    print(*receipt.heading(lanes, random_weights=options.synthetic is not None), sep="\n", flush=True)
    for result in checks.verify(lanes, tokens):
        print(receipt.line(result), flush=True)
        results.append(result)
    print("", receipt.verdict(results), sep="\n")
    if any(result.fault for result in results):
        raise typer.Exit(1)
