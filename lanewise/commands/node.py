"""What a command does on any machine but the first, under --nnodes."""

import signal
from contextlib import suppress

from lanewise.core.options import Options


def follow(options: Options) -> None:
    """Run this machine's ranks until the first machine stops, or a signal says so."""
    from lanewise.core.startup.node import run_node
    from lanewise.server.log import log_to_stderr

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        run_node(options, log_to_stderr().info)
