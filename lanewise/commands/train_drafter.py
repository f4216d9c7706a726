"""`lanewise train-drafter`: makes a drafter for any model, from the model's own replies."""

import math
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Event
from typing import Annotated, Any

import typer

from lanewise.commands import flags
from lanewise.commands.prompt_file import read_prompt
from lanewise.core.errors import SetupError
from lanewise.core.options import Options

_FIXED = flags.left_at_defaults("drafter_bits", "drafter_context", "synthetic_drafter", "no_drafts", "budget")
_FIXED |= flags.left_at_defaults("no_prefix_cache", "snapshot", "offload", "kv_cache", "prefill", "tensor")
_FIXED |= flags.TEXT_ONLY | {"drafter": None}
_SIZES = flags.counts(
    context="Tokens of prompt plus reply. By default, room for the longest prompt.",
    parallel="Streams that write replies. By default, as many as fit.",
)
_TEMPERATURE = typer.Option(
    help="Of the replies that it learns from. By default most are greedy.", metavar="X", rich_help_panel="Reply"
)


@flags.takes_model(flags.THINKING, _SIZES, {"temperature": _TEMPERATURE}, optional=False, **_FIXED)
def train_drafter(
    options: Options,
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="A new or empty folder, or one from an earlier run to go on with.")
    ],
    minutes: Annotated[float, typer.Option(metavar="X", help="The time for the whole run.")] = 20,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="JSON lines of text or messages. By default the target's own.")
    ] = None,
    origin: Annotated[str | None, typer.Option("--from", metavar="DRAFTER", help="A DFlash to start from.")] = None,
) -> None:
    """Train a drafter on the target's own replies, and measure it. It changes the speed, and never a reply."""
    if not 0 < minutes < math.inf:
        raise SetupError(f"--minutes must be above 0, not {minutes:g}")

    from lanewise.training.prompt_file import PromptFile
    from lanewise.training.run import Job, train
    from lanewise.training.session import Surroundings, as_time

    file = PromptFile.parse(read_prompt(prompts), str(prompts)) if prompts else None
    job, stop = Job(options, Path(os.path.expanduser(out)), 60 * minutes, file, origin), Event()
    outcome = train(job, Surroundings(time.monotonic, _say, stop), partial(_stopping, stop))
    if history := outcome.history:
        totals = f"{history.steps:,} steps on {history.reply_tokens:,} reply tokens, in {as_time(history.seconds)}"
        print(f"{out} has had {totals}")
    if outcome.rows is None:
        _say("Stopped. The same command goes on from there" if history else "Stopped before the first step")
        raise typer.Exit(130)
    model = ["--target", options.target] if options.target else ["--synthetic", options.synthetic or ""]
    print(*_table(outcome.rows), shlex.join(["lanewise", "serve", *model, "--drafter", str(out)]), sep="\n")


def _say(line: str) -> None:
    """A long run's progress belongs in a log too, so it is not only for terminals."""
    print(line, file=sys.stderr, flush=True)


@contextmanager
def _stopping(stop: Event) -> Iterator[None]:
    """Within this, a first Ctrl-C or SIGTERM only sets `stop`. A second acts as it otherwise would."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        stop.set()
        restore()

    for number in handlers:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()


def _table(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if not rows:
        yield "Nothing could be measured: the held-out prompts do not fit, or their replies end or loop at once"
        return
    yield "Greedy, one stream, copy drafts off and looping replies cut:"
    yield f"{'':<10}{'prompts':>8}{'tokens a round':>16}{'with full chains':>18}{'plain tok/s':>13}{'drafted':>9}"
    chains = {row["kind"]: row["tokens_a_round"] for row in rows if row["mode"] == "full chains"}
    for row in rows:
        if row["mode"] == "served":
            counts = f"{row['kind']:<10}{row['prompts']:>8}{row['tokens_a_round']:>16.2f}{chains[row['kind']]:>18.2f}"
            yield f"{counts}{row['plain_tok_per_s']:>13,.1f}{row['drafted_tok_per_s']:>9,.1f}"
