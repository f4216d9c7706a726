"""The server's socket. It is opened before the model loads, so a busy port is reported at once."""

import errno
import socket

from lanewise.core.errors import SetupError

_SEND_BUFFER_BYTES = 2**17  # left alone it grows to megabytes, which hide whether a client is reading


def listen(address: str, port: int) -> socket.socket:
    """Clients that connect before the model is ready wait for it."""
    try:
        listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {port} on {address} is in use; choose another with --port") from error
        raise SetupError(f"cannot listen on {address} port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it made
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    return listener


def base_url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}/v1" if listener.family == socket.AF_INET6 else f"http://{address}:{port}/v1"
