"""A hub model without its weights: sparse files of the real sizes, which hold the headers and read as zeros beyond."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from lanewise.core.errors import ModelError
from lanewise.core.weights import gguf_header, safetensors_file
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.hub import TIMEOUT_S, Files, hub_errors
from lanewise.core.weights.mapped import CutShortError, MappedFile
from lanewise.core.weights.source import open_path

_FIRST_BYTES = 1 << 16
_GROWTH = 4  # a GGUF does not say how long its header is
_CONNECTIONS = 8


class NoOutlineError(Exception):
    """The headers could not be fetched or stored, which says nothing of the model."""


@contextmanager
def outline(files: Files) -> Iterator[Checkpoint]:
    """Downloads only the config, the tokenizer and the start of each file of weights."""
    with hub_errors(files.name):
        small, weights = {file: files.get(file) for file in files.small()}, files.weights()
    with TemporaryDirectory(prefix="lanewise-") as root:
        folder = Path(root, files.name.repo)
        try:
            _fill(folder, small, weights, partial(_fetch_range, files.name.repo))
            yield open_path(folder / (files.name.file or ""), files.name.text)
        except ModelError as error:
            raise ModelError(str(error).replace(root + os.sep, "")) from None


_Fetch = Callable[[str, int, int], tuple[bytes, int]]


def _fill(folder: Path, small: dict[str, Path], weights: list[str], fetch: _Fetch) -> None:
    try:
        folder.mkdir(parents=True)
        for file, cached in small.items():
            (folder / file).symlink_to(cached.absolute())
        with ThreadPoolExecutor(_CONNECTIONS) as threads:
            list(threads.map(partial(_write_header, folder, fetch), weights))
    except ModelError:
        raise
    except Exception as error:  # the hub's transports share no base class
        raise NoOutlineError from error


def _write_header(folder: Path, fetch: _Fetch, file: str) -> None:
    path, read = folder / file, gguf_header.read_header if file.endswith(".gguf") else safetensors_file.read_header
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stream:
        while True:
            start = stream.tell()
            data, size = fetch(file, start, max(_GROWTH * start, _FIRST_BYTES))
            stream.write(data)
            stream.flush()
            with suppress(CutShortError):
                read(MappedFile(path))
                break
            if not data or stream.tell() >= size:
                break
        stream.truncate(size)


def _fetch_range(repo: str, file: str, start: int, end: int) -> tuple[bytes, int]:
    """These bytes of a file, and its size. A mirror that ignores the range is left as soon as it has sent them."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    url, data = hf_hub_url(repo, file), bytearray()
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_S) as response:
        ranged = response.raise_for_status().status_code == 206
        size = int(response.headers["Content-Range" if ranged else "Content-Length"].rpartition("/")[2])
        first = start if ranged else 0
        for chunk in response.iter_bytes():
            data += chunk
            if first + len(data) >= end:
                break
    return bytes(data[start - first : end - first]), size
