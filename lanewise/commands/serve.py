"""`lanewise serve`: the HTTP server."""

from typing import Annotated, Any

import typer

from lanewise.commands import flags
from lanewise.core.options import Options
from lanewise.server.limits import Limits


def _access(description: str, metavar: str, envvar: str | None = None) -> Any:
    return typer.Option(
        help=f"{description} May be repeated.", metavar=metavar, envvar=envvar, rich_help_panel="Access"
    )


@flags.takes_model()
def serve(
    options: Options,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free port.")] = 8080,
    queue: Annotated[int, typer.Option(min=0, metavar="N", help="Requests that may wait for a stream.")] = Limits.queue,
    api_key: Annotated[list[str] | None, _access("A key that clients must send.", "KEY", "LANEWISE_API_KEY")] = None,
    cors: Annotated[list[str] | None, _access("An origin whose pages may use the server, or *.", "ORIGIN")] = None,
    allow_host: Annotated[list[str] | None, _access("Another name that clients call the server by.", "NAME")] = None,
) -> None:
    """Answer OpenAI and Anthropic clients over HTTP."""
    from lanewise.core.lanes.process_host import ProcessHost
    from lanewise.server.access import Access, is_loopback
    from lanewise.server.listener import listen
    from lanewise.server.log import log_to_stderr
    from lanewise.server.web import WebServer

    with listen(host, port) as listener:
        access = Access(api_key or (), cors or (), allow_host or (), is_loopback(listener.getsockname()[0]))
        logger = log_to_stderr()
        if access.open_to_network:
            logger.warning("Warning: anyone who can reach %s may use this server; --api-key would stop them", host)
        with ProcessHost("lanewise.core.assembly:assemble", options, logger.info) as loop:
            WebServer(loop, access, Limits(queue=queue)).serve_until_stopped(listener)
