"""`lanewise bench --agents`: scripted agents against a server that is started for them, or against any other."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from lanewise.bench.agents import Script, Server, agent_figures
from lanewise.commands.serve import ASSEMBLE
from lanewise.commands.terminal import note
from lanewise.core.errors import SetupError
from lanewise.core.options import Options


def measure_agents(options: Options | None, url: str | None, api_key: str | None, script: Script) -> dict[str, Any]:
    if (options is None) == (url is None):
        raise SetupError("--agents needs either a --target to serve, or the --url of a server")
    with _serving(options, script.agents) if options else nullcontext(url) as address:
        server = Server(str(address), api_key if url else None)
        note("Measuring")
        return {"model": server.model, "url": server.url, **agent_figures(server, script)}


@contextmanager
def _serving(options: Options, agents: int) -> Iterator[str]:
    """The URL of a server on loopback, whose engine has a process of its own, as under `lanewise serve`."""
    from lanewise.core.client.process_client import ProcessClient
    from lanewise.server.limits import Limits
    from lanewise.server.listener import listen
    from lanewise.server.web import WebServer

    if options.synthetic:
        raise SetupError("--agents sends text, and a --synthetic model has no tokenizer")
    with listen("127.0.0.1", 0) as listener, ProcessClient(ASSEMBLE, options, note) as engine:
        server = WebServer(engine, limits=Limits(queue=max(agents, Limits.queue)))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
