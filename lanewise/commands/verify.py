"""`lanewise verify`: whether the promise holds for this model on this device."""

from typing import Annotated

import typer

from lanewise.commands import flags
from lanewise.commands.node import follow
from lanewise.commands.terminal import note
from lanewise.core.errors import SetupError
from lanewise.core.options import Options


@flags.takes_model(flags.NODES, **flags.NO_DISK)
def verify(
    options: Options,
    tokens: Annotated[int, typer.Option(help="Tokens in each reply.", metavar="N", min=8)] = 20,
) -> None:
    """Check that drafts, other streams and prefill leave every bit of the logits alone, and print a receipt."""

    if options.node_rank:
        follow(options)
        return
    from lanewise.core.startup.assembly import assemble
    from lanewise.verify import checks, receipt
    from lanewise.verify.one_device import unsplit_replies

    try:
        unsplit, left_out = unsplit_replies(options, tokens, note) if options.has_ranks else {}, None
    except SetupError as error:
        unsplit, left_out = {}, f"Not checked: ranks = one device, since without ranks {error}"
    lanes, results = assemble(options, note), []
    print(*receipt.heading(lanes, random_weights=options.synthetic is not None), sep="\n", flush=True)
    for result in checks.verify(lanes, tokens, unsplit):
        print(receipt.line(result), flush=True)
        results.append(result)
    lanes.close()
    print("", *filter(None, [left_out]), receipt.verdict(results), sep="\n")
    if any(result.fault for result in results):
        raise typer.Exit(1)
