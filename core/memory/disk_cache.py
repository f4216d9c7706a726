"""Keeps prefixes on disk. Rounds do not wait for it: files are read and written by a thread of its own.

A pool's share of a prefix is a file for each whole block of its tokens, which longer prefixes have too, and an end
file with the remaining entries and the snapshot. A file is named by a hash of the pool's key, the prefix's
namespace and all tokens so far.
"""

import hashlib
import logging
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch
from torch import Tensor

from lanewise.core.errors import OutOfMemory, allocating
from lanewise.core.memory.file_store import FORMAT, HEADER_BYTES, FileStore
from lanewise.core.memory.pool import StatePool
from lanewise.core.memory.prefixes import Allocations, Prefix, Tokens
from lanewise.core.state.kinds import PAGE

logger = logging.getLogger(__name__)

BLOCK = 256  # tokens

_SNAPSHOT_BYTES_A_TOKEN = 2**20  # a prefix that needs more is quicker to compute than to store
_LEAST_GAIN = 0.25  # the share of what is read that memory must lack
_PAUSE_S = 0.005


@dataclass(frozen=True)
class File:
    name: str
    pool: StatePool
    tokens: range
    is_end: bool


@dataclass(frozen=True)
class Fetched:
    """A prefix that has been read from disk."""

    length: int
    contents: Mapping[File, Mapping[str, Tensor]]

    def fill(self, allocations: Allocations) -> None:
        """Bring new allocations to this length."""
        for pool, allocation in allocations.items():
            pool.grow(allocation, self.length)
            allocation.length = self.length
        for file, tensors in self.contents.items():
            pool, allocation = file.pool, allocations[file.pool]
            for index, kind in enumerate(pool.allocators):
                pool.write(kind, allocation.pages[kind], file.tokens, tensors[f"pages.{index}"])
            if file.is_end:
                pool.restore(allocation, self.length, tensors["snapshot"], int(tensors["behind"]))


class DiskCache:
    """Writes kept prefixes behind the rounds, and reads them back for later prompts."""

    def __init__(self, file_store: FileStore, identities: Mapping[StatePool, str]) -> None:
        """Each pool's identity tells of all that decides its bits."""
        self.file_store = file_store
        self._keys = {pool: _key(pool, identity) for pool, identity in identities.items()}
        self._thread = ThreadPoolExecutor(1, "lanewise disk")
        self._unwritten: dict[Prefix, list[File]] = {}
        self._writing: tuple[Prefix, Future[bool]] | None = None  # whose result says if there is more to do

    @property
    def busy(self) -> bool:
        return bool(self._unwritten or self._writing)

    def add(self, prefix: Prefix) -> None:
        """Queue a prefix to be written, unless it is dropped before its turn."""
        length = len(prefix.tokens)
        digests = _digests(prefix.namespace, prefix.tokens, {*range(BLOCK, length, BLOCK), length})
        files = [file for pool in prefix.saved for file in self._files(pool, length, digests)]
        cheap = sum(pool.snapshot_bytes for pool in prefix.saved) <= length * _SNAPSHOT_BYTES_A_TOKEN
        if cheap and sum(map(_size, files)) <= self.file_store.budget_bytes:
            self._unwritten[prefix] = files

    def drop(self, prefix: Prefix) -> None:
        self._unwritten.pop(prefix, None)
        if self._writing and self._writing[0] is prefix:  # the thread may be reading its snapshot
            wait([self._writing[1]])

    def step(self) -> None:
        """If the thread is free, hand it the next file of the latest prefix."""
        if self._writing:
            prefix, unfinished = self._writing
            if not unfinished.done():
                return
            if not unfinished.result():
                self._unwritten.pop(prefix, None)
            self._writing = None
        if self._unwritten:
            prefix, files = next(reversed(self._unwritten.items()))
            names = [file.name for file in files]
            if file := next((file for file in files if file.name not in self.file_store.sizes), None):
                self._write(prefix, file, {*names})
            else:
                self._writing = prefix, self._thread.submit(lambda: bool(self.file_store.touch(names)))

    def wait(self) -> None:
        """With no round to run, give the thread a moment to finish what it has."""
        wait([self._thread.submit(lambda: None)], _PAUSE_S)

    def close(self) -> None:
        """Write what is left."""
        while self.busy:
            self.step()
            self.wait()
        self._thread.shutdown()

    def fetch(
        self, namespace: bytes, prompt: Tokens, pools: Collection[StatePool], have: int
    ) -> Future[Fetched | None] | None:
        """Start to read the longest prefix on disk, if it adds enough to what memory has. None comes of damage."""
        lengths = {int(name.split("-")[1]) for name in list(self.file_store.sizes)} | {
            *range(BLOCK, len(prompt), BLOCK)
        }
        digests = _digests(namespace, prompt, {length for length in lengths if 0 < length < len(prompt)})
        for length in reversed(digests):
            if length - have < _LEAST_GAIN * length:
                break
            if all(self._has(pool, length, digests) for pool in pools):
                files = [file for pool in pools for file in self._files(pool, length, digests)]
                return self._thread.submit(self._read, length, files)
        return None

    def _write(self, prefix: Prefix, file: File, spared: set[str]) -> None:
        try:
            with allocating():
                self._writing = (
                    prefix,
                    self._thread.submit(self.file_store.put, file.name, _gather(prefix, file), spared),
                )
        except OutOfMemory:
            logger.warning("A prefix is not kept on disk, for lack of memory to copy it")
            del self._unwritten[prefix]

    def _read(self, length: int, files: Iterable[File]) -> Fetched | None:
        contents = {}
        for file in files:
            if (tensors := self.file_store.get(file.name)) is None:
                return None
            contents[file] = tensors
        return Fetched(length, contents)

    def _has(self, pool: StatePool, length: int, digests: Mapping[int, bytes]) -> bool:
        return all(file.name in self.file_store.sizes for file in self._last_first(pool, length, digests))

    def _files(self, pool: StatePool, length: int, digests: Mapping[int, bytes]) -> list[File]:
        return list(self._last_first(pool, length, digests))[::-1]

    def _last_first(self, pool: StatePool, length: int, digests: Mapping[int, bytes]) -> Iterable[File]:
        def file(start: int, stop: int, is_end: bool) -> File:
            digest = hashlib.sha256(self._keys[pool] + digests[stop]).hexdigest()[:40]
            return File(f"{'end' if is_end else 'block'}-{stop}-{digest}.safetensors", pool, range(start, stop), is_end)

        whole = length - length % BLOCK
        if whole < length or pool.snapshot_bytes:
            yield file(whole, length, is_end=True)
        for stop in range(whole, 0, -BLOCK) if pool.allocators else ():
            yield file(stop - BLOCK, stop, is_end=False)


def _key(pool: StatePool, identity: str) -> bytes:
    layout = [(kind, extent.span, extent.dtype) for kind, extent in pool.extents.items()]
    return hashlib.sha256(repr((FORMAT, BLOCK, identity, layout)).encode()).digest()


def _digests(namespace: bytes, tokens: Tokens, lengths: Iterable[int]) -> dict[int, bytes]:
    """The digest of the tokens up to each length, shortest first."""
    digests, running, done = {}, hashlib.sha256(hashlib.sha256(namespace).digest()), 0
    for length in sorted(lengths):
        running.update(tokens[done:length].tobytes())
        digests[length], done = running.digest(), length
    return digests


def _size(file: File) -> int:
    pool = file.pool
    pages = sum(pool.page_bytes(kind) // PAGE * -(-len(file.tokens) // kind.stride) for kind in pool.allocators)
    return HEADER_BYTES + pages + pool.snapshot_bytes * file.is_end


def _gather(prefix: Prefix, file: File) -> dict[str, Tensor]:
    pool, saved = file.pool, prefix.saved[file.pool]
    tensors = {f"pages.{i}": pool.read(kind, saved.pages[kind], file.tokens) for i, kind in enumerate(pool.allocators)}
    return tensors | ({"snapshot": saved.snapshot, "behind": torch.tensor([saved.behind])} if file.is_end else {})
