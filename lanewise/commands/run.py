"""`lanewise run`: one prompt, one reply."""

import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lanewise.commands import flags
from lanewise.commands.prompt_file import decode_prompt, read_prompt
from lanewise.commands.terminal import load, note, print_reply
from lanewise.core.errors import RequestError
from lanewise.core.options import Options

if TYPE_CHECKING:
    from lanewise.core.messages.controls import Controls

_PATIENCE_S = 5
_WAITING = "note: waiting for standard input to end; if none is coming, run with < /dev/null"


@flags.takes_model(flags.THINKING, parallel=1)
@flags.takes_controls()
def run(
    options: Options,
    controls: "Controls",
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Piped input follows it, or stands for it.")
    ] = None,
    prompt_file: Annotated[Path | None, typer.Option(metavar="PATH", help="A file that holds the prompt.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    system: flags.System = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="An image to show before the prompt. May be repeated.")
    ] = None,
) -> None:
    """Answer one prompt."""
    from lanewise.core.text.chat import Chat

    if raw and (system is not None or image):
        name = "image" if image else "system"
        raise RequestError(name, f"--{name} needs the chat template, which --raw leaves out")
    images, text = [_image_part(path) for path in image or ()], _prompt_text(prompt, prompt_file)
    question = {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}
    opening = [] if system is None else [{"role": "system", "content": system}]
    with load(options) as client:
        if images and not client.summary.images:
            remedy = "for a GGUF, name one with --mmproj"
            raise RequestError("image", f"--image needs a vision tower, and {client.summary.name} has none; {remedy}")
        print_reply(client, client.prepare(text if raw else Chat([*opening, question]), controls))


def _image_part(path: Path) -> dict[str, object]:
    """A file that is no image is refused before the model is loaded."""
    from lanewise.core.images.decoding import BadImage, decode
    from lanewise.core.images.parts import read_file

    try:
        decode(file := read_file(path))
    except BadImage as error:
        raise RequestError("image", f"--image {path} {error}") from None
    return {"type": "image", "image": file}


def _prompt_text(prompt: str | None, path: Path | None) -> str:
    if prompt is not None and path is not None:
        raise RequestError("prompt", "give either --prompt or --prompt-file, not both")
    # The newline that ends the last line was put there by an editor or by echo, not meant for the model.
    if path and path not in (Path("-"), Path("/dev/stdin")):
        prompt = read_prompt(path).removesuffix("\n")
    piped = _standard_input().removesuffix("\n") if prompt is None or _is_piped() else ""
    if not (prompt := "\n\n".join(filter(None, (prompt, piped)))):
        raise RequestError("prompt", "the prompt is empty; give one with --prompt, --prompt-file or standard input")
    return prompt


def _is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def _standard_input() -> str:
    if sys.stdin.isatty():
        note("Type a prompt, then Ctrl-D.")
    reminder = threading.Timer(_PATIENCE_S, print, [_WAITING], {"file": sys.stderr})
    if _is_piped():
        reminder.start()
    try:
        return decode_prompt(sys.stdin.buffer.read(), "standard input")
    finally:
        reminder.cancel()
