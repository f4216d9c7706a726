"""Who may use the server: by the name that they call it, the page that they come from, and their key."""

import base64
import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Iterator, Sequence

from starlette.datastructures import Headers
from starlette.types import Scope

from lanewise.core.errors import SetupError
from lanewise.server.exchange import Fault

_NAME = r"[\w.-]+|\[[\da-f:.]+\]"
_HOST = re.compile(rf"({_NAME})(:\d*)?")
_ORIGIN = re.compile(rf"\*|[a-z][a-z\d+.-]*://({_NAME})(:\d+)?")


class Access:
    def __init__(
        self, keys: Sequence[str] = (), origins: Sequence[str] = (), hosts: Sequence[str] = (), loopback: bool = True
    ) -> None:
        """Beyond `loopback`, keys stand in for the check of names, unless `hosts` lists some."""
        if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
            raise SetupError("an API key must be printable ASCII without spaces, and cannot be empty")
        self.origins = [origin.lower().removesuffix("/") for origin in origins]
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise SetupError(f"--cors takes * or an origin such as http://localhost:3000, not {origin!r}")
        for host in hosts:
            if not re.fullmatch(_NAME, host.lower()):
                raise SetupError(f"--allow-host takes a name without a port, such as llm.example.org, not {host!r}")
        self._digests = [_digest(key.encode()) for key in keys]
        self._loopback = loopback
        self._checks_host = loopback or bool(hosts) or not keys
        own_names = _machine_names() if self._checks_host and not loopback else ()
        self._hosts = {_host_name(host) for host in (*hosts, *own_names)}
        self.shared = len(set(keys)) > 1  # by callers who must not see each other's requests
        self.open_to_network = not loopback and not keys

    def fault(self, scope: Scope) -> Fault | None:
        """Why a request is refused, if it is."""
        headers = Headers(scope=scope)
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and self._checks_host and not self._is_ours(_host_name(host), scope["server"][0]):
            message = f"the Host {host!r:.100} is not this server's; --allow-host adds a name"
            return Fault(403, message, code="host_not_allowed")
        # A browser sends some POSTs to any address without asking first, so withholding CORS headers is not enough.
        if _is_foreign(headers) and origin not in self.origins and "*" not in self.origins:
            message = f"pages from {origin!r:.100} may not use this server; --cors allows an origin"
            return Fault(403, message, code="origin_not_allowed")
        if self._digests and scope["path"] != "/health" and not self.owner(headers):
            message = "the API key is wrong or missing; send it as a bearer token or in x-api-key"
            return Fault(401, message, code="invalid_api_key")
        return None

    def owner(self, headers: Headers) -> str:
        """The digest of the first valid key that a request offers. It is empty if there is none."""
        offers = [_digest(key) for key in _offered_keys(headers)]
        valid = [digest for offer in offers for digest in self._digests if hmac.compare_digest(offer, digest)]
        return valid[0].hex() if valid else ""

    def _is_ours(self, name: str, local_address: str) -> bool:
        """A page that points its own domain at this machine passes for the same origin, but its name gives it away."""
        if name in self._hosts or name == local_address or is_loopback(name):
            return True
        return not self._loopback and _is_address(name)  # any, since a port may be forwarded from another


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return f".{name}".endswith(".localhost")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _machine_names() -> list[str]:
    name = socket.gethostname()
    short = name.partition(".")[0]
    return [own for own in (name, short, f"{short}.local", socket.getfqdn()) if _host_name(own)]


def _is_foreign(headers: Headers) -> bool:
    if headers.get("sec-fetch-site") == "same-origin":  # behind a proxy that rewrites the Host
        return False
    host = headers.get("host")
    return headers.get("origin") not in (None, f"http://{host}", f"https://{host}")


def _host_name(host: str) -> str:
    match = _HOST.fullmatch(host.lower())
    return match[1].strip("[]").removesuffix(".") if match else ""


def _offered_keys(headers: Headers) -> Iterator[bytes]:
    """A browser adds a password that it remembers to any page's requests, so only our own page may use one."""
    yield headers.get("x-api-key", "").encode("latin-1")
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield credentials.strip().encode("latin-1")
    elif scheme.lower() == "basic" and not _is_foreign(headers):
        try:
            yield base64.b64decode(credentials).partition(b":")[2]
        except ValueError:
            return


def _digest(key: bytes) -> bytes:
    """Of one length, so that a comparison's time does not tell a key's."""
    return hashlib.sha256(key).digest()
