"""A model that runs in this process and writes to the terminal: replies to stdout, and all else to stderr."""

from __future__ import annotations

import os
import sys
import time
from contextlib import closing
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from lanewise.core.client.thread_client import ThreadClient
    from lanewise.core.messages.request import Request
    from lanewise.core.options import Options

notes = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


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


def print_reply(client: ThreadClient, request: Request) -> str:
    """Print a reply as it comes, and return it."""
    text, tokens, start = "", 0, time.perf_counter()
    encoding = sys.stdout.encoding
    with closing(client.updates(request)) as updates:
        for update in updates:
            print(update.text.encode(encoding, "replace").decode(encoding), end="", flush=True)
            text += update.text
            tokens += len(update.tokens)
    print(flush=True)
    if finish := update.finish:
        note(
            f"{tokens} tokens in {time.perf_counter() - start:.2f} s and {finish.rounds} rounds, "
            f"{finish.accepted} of {finish.drafted} drafts accepted, seed {request.sampling.seed}"
            + (", cut off at the token limit" if finish.reason == "length" else "")
            + (f", read {cut.kept_tokens} of {cut.prompt_tokens} prompt tokens" if (cut := update.compression) else "")
        )
    return text
