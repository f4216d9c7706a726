"""`lanewise serve`: the HTTP server."""

import os
import socket
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lanewise.commands import flags
from lanewise.commands.node import follow
from lanewise.core.errors import SetupError
from lanewise.core.options import Options
from lanewise.server.limits import Limits

if TYPE_CHECKING:
    from lanewise.core.client.engine_client import EngineClient
    from lanewise.core.messages.protocol import Report

ASSEMBLE = "lanewise.core.startup.assembly:serving_loop"
KEY = "LANEWISE_API_KEY"
OTHERS_KEYS = ("VLLM_API_KEY", "LLAMA_API_KEY")  # or a launch script that moves here would leave the server open


def _access(description: str, metavar: str, envvar: str | None = None) -> Any:
    return typer.Option(
        help=f"{description} May be repeated.", metavar=metavar, envvar=envvar, rich_help_panel="Access"
    )


def _cluster(description: str, metavar: str, least: int | None = None) -> Any:
    return typer.Option(help=description, metavar=metavar, min=least, rich_help_panel=flags.SEVERAL_MACHINES)


@flags.takes_model(flags.THINKING, flags.SAMPLING, flags.NODES)
def serve(
    options: Options,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free port.")] = 8080,
    name: Annotated[str | None, typer.Option(metavar="TEXT", help="The model's id, as clients see it.")] = None,
    queue: Annotated[int, typer.Option(min=0, metavar="N", help="Requests that may wait for a stream.")] = Limits.queue,
    api_key: Annotated[list[str] | None, _access("A key that clients must send.", "KEY", KEY)] = None,
    cors: Annotated[list[str] | None, _access("An origin whose pages may use the server, or *.", "ORIGIN")] = None,
    allow_host: Annotated[list[str] | None, _access("Another name that clients call the server by.", "NAME")] = None,
    replicas: Annotated[int | None, _cluster("Run this many copies of the model on a Ray cluster.", "N", 1)] = None,
    ray_address: Annotated[
        str | None, _cluster("Its head node. By default, this machine's cluster.", "ADDRESS")
    ] = None,
) -> None:
    """Answer OpenAI and Anthropic clients over HTTP."""
    from lanewise.server.access import Access, is_loopback
    from lanewise.server.listener import listen
    from lanewise.server.log import log_to_stderr
    from lanewise.server.web import WebServer

    if ray_address is not None and replicas is None:
        if not options.has_ranks:
            raise SetupError("--ray-address needs --replicas or --tensor-parallel")
        replicas = 1
    if replicas and (options.target_gpus or options.draft_gpu or options.nnodes > 1):
        raise SetupError("on Ray, the cluster picks the GPUs, so --target-gpus, --draft-gpu and --nnodes do not apply")
    if options.node_rank:
        follow(options)
        return
    if name is not None and not (name.strip() and name.isprintable()):
        raise SetupError(f"--name must be printable text, not {name!r}")
    with listen(host, port) as listener:
        logger = log_to_stderr()
        keys = api_key or _others_keys(logger.info)
        access = Access(keys, cors or (), allow_host or (), is_loopback(listener.getsockname()[0]))
        if access.open_to_network:
            if KEY in os.environ:  # as when the file that was to fill it is missing
                raise SetupError(f"{KEY} is empty, so anyone could use the server; give it a key, or unset it")
            logger.warning("Warning: anyone who can reach %s may use this server; --api-key would stop them", host)
        with _load(options, replicas, ray_address or "auto", listener, logger.info) as engine:
            engine.summary = replace(engine.summary, name=name or engine.summary.name)
            WebServer(engine, access, Limits(queue=queue)).serve_until_stopped(listener)


def _others_keys(report: "Report") -> tuple[str, ...]:
    for name in OTHERS_KEYS:
        if value := os.environ.get(name):
            report(f"Clients must send the key in {name}")
            return tuple(value.split(",")) if name == "LLAMA_API_KEY" else (value,)
    return ()


def _load(
    options: Options, replicas: int | None, ray_address: str, listener: socket.socket, report: "Report"
) -> AbstractContextManager["EngineClient"]:
    if replicas is None:
        from lanewise.core.client.process_client import ProcessClient

        return ProcessClient(ASSEMBLE, options, report)
    from lanewise.cluster.ray_serve import ray_client

    name = f"lanewise-{socket.gethostname()}-{listener.getsockname()[1]}"
    return ray_client(ASSEMBLE, options, replicas, ray_address, name, report)
