"""The `lanewise` command. Its modules import torch and the web libraries late, so that `--help` is quick."""

import os
import sys
from typing import Annotated

import typer
from typer.core import TyperOption

from lanewise.commands import listing
from lanewise.commands.bench import bench
from lanewise.commands.chat import chat
from lanewise.commands.contract import contract
from lanewise.commands.foreign.table import FLAGS
from lanewise.commands.foreign.translation import HELP, Command, WrongFlag, translate
from lanewise.commands.info import info
from lanewise.commands.perplexity import perplexity
from lanewise.commands.run import run
from lanewise.commands.serve import serve
from lanewise.commands.train_drafter import train_drafter
from lanewise.commands.verify import verify
from lanewise.core.errors import LanewiseError
from lanewise.core.version import version_of

_OTHERS = "The usual flags of llama-server and vLLM work too, such as -m, -hf, -c, -ngl and --max-model-len."

app = typer.Typer(
    help="Fast LLM serving with exactly the reply that plain decoding gives.",
    cls=listing.Group,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": HELP},
)
for command in (serve, run, chat, info, bench, perplexity, verify, contract, train_drafter):
    app.command(cls=listing.Command, epilog=_OTHERS if command is serve else None)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print("lanewise", version_of("lanewise"))
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declares the flags that belong to no command."""


def main() -> None:
    try:
        app(_in_our_spelling(sys.argv[1:]), prog_name="lanewise")
    except (LanewiseError, WrongFlag) as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        sys.exit(2 if isinstance(error, WrongFlag) else 1)


def _in_our_spelling(arguments: list[str]) -> list[str]:
    """The commands that take a model also take other servers' flags."""
    if arguments and (first := arguments[0].partition("=")[0]) in FLAGS.keys() - {"-v"} | {
        "--target",
        "--host",
        "--port",
    }:
        raise WrongFlag(f"a command comes first, as in `lanewise serve {first} ...`")
    command = typer.main.get_group(app).commands.get(arguments[0]) if arguments else None
    options = [parameter for parameter in command.params if isinstance(parameter, TyperOption)] if command else []
    takes_value = {flag: not option.is_flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    if "--target" not in takes_value:
        return arguments
    takes_argument = bool(command and len(command.params) > len(options))
    translation = translate(Command(arguments[0], takes_value, takes_argument), arguments[1:], os.environ)
    for note in translation.notes:
        print("note:", *note.splitlines(), file=sys.stderr)
    return [arguments[0], *translation.arguments]
