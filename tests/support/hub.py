"""A Hugging Face hub on loopback, which serves the folders below one of its own as repositories."""

import hashlib
import json
import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants


class Hub(ThreadingHTTPServer):
    def __init__(self, remote: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.remote, self.commit, self.obeys_ranges, self.down = remote, "a" * 40, True, False
        self.requests, self.downloads, self.ranged = 0, [], Counter()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        listing = re.fullmatch(r"/api/models/([^/]+/[^/?]+).*", self.path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/([^?]+).*", self.path)
        if hub.down or not (listing or file):
            return self.answer(503 if hub.down else 404, b"")
        if listing:
            folder = hub.remote / listing[1]
            files = [{"rfilename": path.relative_to(folder).as_posix()} for path in folder.rglob("*.*")]
            return self.answer(200, json.dumps({"id": listing[1], "sha": hub.commit, "siblings": files}).encode())
        data = (hub.remote / file[1] / file[2]).read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": hub.commit}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and hub.obeys_ranges:
            part = data[(start := int(wanted[1])) : int(wanted[2]) + 1]
            hub.ranged[file[2]] += len(part)
            return self.answer(206, part, {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"})
        if self.command == "GET" and not wanted:
            hub.downloads.append(file[2])
        return self.answer(200, data, headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers={}):  # noqa: B006
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(root: Path) -> Iterator[Hub]:
    """The hub's client talks to this hub alone, with empty caches."""
    with Hub(root / "remote") as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        patch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", str(root / "cache"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setenv("LANEWISE_CACHE_DIR", str(root / "own"))
        try:
            yield hub
        finally:
            hub.shutdown()
