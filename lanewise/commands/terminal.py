"""A model that runs in this process and writes to the terminal: replies to stdout, and all else to stderr."""

from __future__ import annotations

import os
import re
import sys
import time
from contextlib import closing
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from lanewise.core.client.thread_client import ThreadClient
    from lanewise.core.messages.request import Request, Update
    from lanewise.core.options import Options

notes = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def note(line: str) -> None:
    """Tell a person something that a script has no use for."""
    if notes.is_terminal:
        notes.print(Text(line, "dim"))


def load(options: Options) -> ThreadClient:
    from lanewise.core.client.thread_client import ThreadClient
    from lanewise.core.startup.assembly import serving_loop

    try:
        return ThreadClient(serving_loop, options, note)
    except KeyboardInterrupt:
        os._exit(130)  # an orderly exit would wait for a download


def printable(text: str) -> str:
    """A model's text as stdout can take it. A terminal is shown no control character, since it would obey one."""
    text = _CONTROLS.sub("\ufffd", text.replace("\r", "")) if sys.stdout.isatty() else text
    return text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding)


class Printer:
    """Prints a reply as the model writes it."""

    def write(self, update: Update) -> None:
        print(printable(update.text), end="", flush=True)

    def close(self) -> None:
        print(flush=True)


def print_reply(client: ThreadClient, request: Request, printer: Printer | None = None) -> None:
    """Print a reply as it comes, and then its counts."""
    tokens, start = 0, time.perf_counter()
    with closing(printer or Printer()) as printer, closing(client.updates(request)) as updates:
        for update in updates:
            printer.write(update)
            tokens += len(update.tokens)
    if finish := update.finish:
        note(
            f"{tokens} tokens in {time.perf_counter() - start:.2f} s and {finish.rounds} rounds, "
            f"{finish.accepted} of {finish.drafted} drafts accepted, seed {request.sampling.seed}"
            + (", cut off at the token limit" if finish.reason == "length" else "")
            + (f", read {cut.kept_tokens} of {cut.prompt_tokens} prompt tokens" if (cut := update.compression) else "")
        )
