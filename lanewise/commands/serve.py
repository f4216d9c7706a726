"""`lanewise serve`: the HTTP server."""

import logging
from typing import Annotated

import typer

from lanewise.commands import flags
from lanewise.core.options import Options

logger = logging.getLogger("lanewise")


@flags.takes_model()
def serve(
    options: Options,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free port.")] = 8080,
) -> None:
    """Answer OpenAI clients over HTTP."""
    from lanewise.core.lanes.process_host import ProcessHost
    from lanewise.server.listener import listen
    from lanewise.server.web import WebServer

    with listen(host, port) as listener:
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
        with ProcessHost("lanewise.core.assembly:assemble", options, logger.info) as loop:
            WebServer(loop).serve_until_stopped(listener)
