"""A drafter's real acceptance and speed on the prompts that `train-drafter` holds out, as trees and as chains.

    python benchmarks/acceptance.py --target MODEL --drafter FOLDER

Copy drafts are off, and looping replies are cut. "Served" lets the scheduler choose among the drafts, and "full" runs
them all. Where all run, `expected` is the tokens a round that the drafts' chances led the scheduler to expect.
"""

from dataclasses import replace
from typing import Annotated

import typer

from lanewise.bench.acceptance import acceptance
from lanewise.commands import flags
from lanewise.core.messages.request import Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.training.prompts import Encoder, Prompts

_LINE = "{:>11} {:<6} {:<14} {:>7} {:>4} {:>6} {:>6} {:>14} {:>8} {:>11} {:>8} {:>6}"
_FIELDS = {
    "kind": "kind",
    "mode": "mode",
    "prompts": "prompts",
    "cut": "cut",
    "tokens": "tokens",
    "rows": "rows_a_stream",
    "tokens a round": "tokens_a_round",
    "expected": "expected_tokens_a_round",
    "plain tok/s": "plain_tok_per_s",
    "drafted": "drafted_tok_per_s",
    "ratio": "ratio",
}


@flags.takes_model(parallel=1, no_prefix_cache=True, **flags.NO_DISK)
def main(options: Options, tokens: Annotated[int, typer.Option(min=2, help="The longest reply.")] = 256) -> None:
    lanes = assemble(options, print)
    summary = lanes.summary
    held_out = Prompts(Encoder(lanes.tokenizer, options), summary.vocab, summary.context, 0, "", print).held_out(None)
    print(_LINE.format("temperature", *_FIELDS))
    for temperature in (0, 1):
        kinds = {
            kind: [replace(each, sampling=Sampling(n, temperature), max_tokens=tokens) for n, each in enumerate(own)]
            for kind, own in held_out.items()
        }
        for row in acceptance(lanes, kinds):
            print(_LINE.format(temperature, *(row[field] or "" for field in _FIELDS.values())), flush=True)


if __name__ == "__main__":
    typer.run(main)
