"""Where the ranks find each other and leave word: torch's key-value store, which the leader hosts."""

import json
import math
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from ipaddress import ip_address
from itertools import count
from typing import Any, Self, TypeVar

import torch

from lanewise.core.errors import SetupError, stop_if_abandoned

dist: Any = torch.distributed  # a build of torch may lack all that it holds, so nothing is imported from it

T = TypeVar("T")

LOOPBACK = "127.0.0.1"
TICK_S = 0.25  # between two polls of the store

CONNECTING = timedelta(seconds=60)  # for ranks that have all come to find each other
FOR_EVER = timedelta(days=3650)
_ARRIVAL_S = 1800  # for the other machines, which may still be downloading the model


class Board:
    """A connection to the store. Values are JSON, so nothing that a peer sends is ever run."""

    def __init__(self, store: Any) -> None:
        self.store = store

    @classmethod
    def host(cls, address: str, port: int) -> Self:
        """Listen on this address alone. Left to itself, torch would listen on all."""
        try:
            family, *_, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
            _refuse_own_name(address, str(place[0]))
            listener = socket.create_server(place[:2], family=family)
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
            raise SetupError(f"the first rank cannot listen on --master-addr {address}, port {port}: {cause}") from None
        address, port = listener.getsockname()[:2]
        return cls(dist.TCPStore(address, port, None, True, CONNECTING, False, master_listen_fd=listener.detach()))

    @classmethod
    def reach(cls, address: str, port: int, patience_s: float = math.inf) -> Self:
        """Connect, once the leader listens and has answered. From then on a call waits out any silence, as of Ctrl-Z.

        Torch would wait for ever, and deaf to signals, for the answer of some other program that has the port.
        """
        ticks = count()

        def listens() -> bool:
            try:
                socket.create_connection((address, port), 5).close()
            except (socket.gaierror, UnicodeError):
                raise SetupError(f"--master-addr {address} is not the name or address of a machine") from None
            except OSError:
                return False
            return True

        def check() -> None:
            if next(ticks) * TICK_S > patience_s:
                cause = f"what listens on --master-addr {address}, port {port} has not answered for {patience_s:g} s"
                raise SetupError(f"{cause}; check that it is the first machine's --master-port")

        wait_until(listens, f"no first rank listens on --master-addr {address}, port {port}")
        return cls(on_a_thread(lambda: dist.TCPStore(address, port, timeout=FOR_EVER), check))

    @property
    def own_address(self) -> str:
        """This machine's address on its route to the leader."""
        family, *_, leader = socket.getaddrinfo(self.store.host, self.store.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as unused:
            unused.connect(leader)  # which only chooses a route
            return str(unused.getsockname()[0])

    def post(self, key: str, value: object) -> None:
        self.store.set(key, json.dumps(value))

    def post_first(self, key: str, value: object) -> None:
        """Post a value, unless the key has one already."""
        self.store.compare_set(key, "", json.dumps(value))

    def read(self, key: str) -> Any:
        """A key's value, or None if nothing has been posted."""
        return json.loads(self.store.get(key)) if self.store.check([key]) else None


def _refuse_own_name(name: str, address: str) -> None:
    """Many systems give their own host name a loopback address, on which the leader would wait in vain."""
    if ip_address(address).is_loopback and name not in (address, "localhost"):
        cause = f"--master-addr {name} stands for {address} here, which no other machine can reach"
        raise SetupError(f"{cause}; give this machine's address on their network")


def on_a_thread(call: Callable[[], T], check: Callable[[], None]) -> T:
    """Wait for a call that nothing can interrupt. If `check` raises, at any tick, the call is left behind."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    (thread := threading.Thread(target=run, name="lanewise connecting", daemon=True)).start()
    while thread.is_alive():
        check()
        thread.join(TICK_S)
    return outcome.result()


def wait_until(happened: Callable[[], object], otherwise: str) -> None:
    """Poll until another rank has come. `otherwise` is the error if it never does."""
    deadline = time.monotonic() + _ARRIVAL_S
    while not happened():
        if time.monotonic() > deadline:
            raise SetupError(f"{otherwise} after {_ARRIVAL_S // 60} minutes")
        stop_if_abandoned()
        time.sleep(TICK_S / 5)
