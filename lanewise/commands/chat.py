"""`lanewise chat`: a conversation in the terminal."""

import contextlib
import importlib
import sys
from collections.abc import Iterator

from lanewise.commands import flags
from lanewise.commands.terminal import load, note, notes, print_reply
from lanewise.core.errors import RequestError
from lanewise.core.options import Options


@flags.takes_model(parallel=1)
def chat(
    options: Options,
    system: flags.System = None,
    max_tokens: flags.MaxTokens = None,
    stop: flags.Stop = None,
    seed: flags.Seed = None,
    temperature: flags.Temperature = 0.0,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    presence_penalty: flags.PresencePenalty = 0.0,
    frequency_penalty: flags.FrequencyPenalty = 0.0,
) -> None:
    """Talk to a model in the terminal."""
    from lanewise.core.lanes.controls import Controls
    from lanewise.core.text.chat import Chat

    controls = Controls(
        max_tokens=max_tokens,
        stop=stop,
        seed=seed,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
    )
    opening = [] if system is None else [{"role": "system", "content": system}]
    with load(options) as host:
        host.prepare(Chat([*opening, {"role": "user", "content": ""}]), controls)  # refuse before anything is typed
        note("Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D or /exit leaves.")
        history = opening
        for line in _lines():
            if line == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = print_reply(host, host.prepare(Chat(asked), controls))
            except RequestError as error:
                notes.print(f"error: {error}" + ("; /clear starts again" if error.code else ""))
            except KeyboardInterrupt:
                print()
                note("Stopped. This turn is forgotten.")
            else:
                history = [*asked, {"role": "assistant", "content": reply}]


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() editing and history
    with contextlib.suppress(EOFError):
        while (line := input("> " if interactive else "").strip()) != "/exit":
            if line:
                yield line
