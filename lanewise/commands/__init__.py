"""The `lanewise` command. Its modules import torch and the web libraries late, so that `--help` is quick."""

import sys

import typer

from lanewise.commands.bench import bench
from lanewise.commands.chat import chat
from lanewise.commands.contract import contract
from lanewise.commands.info import info
from lanewise.commands.run import run
from lanewise.commands.serve import serve
from lanewise.commands.verify import verify
from lanewise.core.errors import LanewiseError

app = typer.Typer(
    help="Fast LLM serving with exactly the reply that plain decoding gives.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (serve, run, chat, info, bench, verify, contract):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="lanewise")
    except LanewiseError as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        sys.exit(1)
