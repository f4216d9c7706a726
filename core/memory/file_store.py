"""A folder of checksummed safetensors files under a byte budget. A file that is not whole is as good as absent."""

import contextlib
import hashlib
import logging
import os
import re
import tempfile
import time
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lanewise.core.errors import SetupError

FORMAT = {"format": "lanewise-prefix", "version": "1"}
HEADER_BYTES = 4096  # more than any file's

_NAME = re.compile(r"(block|end)-\d+-[0-9a-f]{40}\.safetensors")  # nothing else in the folder is ever touched
_DRAFTS = "lanewise-drafts"  # a folder for files on their way in

logger = logging.getLogger(__name__)


class FileStore:
    """Stores files of tensors, and evicts the oldest. One thread may change it while others read its sizes."""

    def __init__(self, folder: Path, budget_bytes: int) -> None:
        self.folder, self.budget_bytes = folder, budget_bytes
        self._warned = False
        try:
            self._make_folders()
            for leftover in (folder / _DRAFTS).iterdir():
                leftover.unlink()
            tempfile.TemporaryFile(dir=folder).close()
            found = {path.name: path.stat() for path in folder.iterdir() if _NAME.fullmatch(path.name)}
        except OSError as error:
            raise SetupError(f"--kv-cache-dir {folder} cannot be used: {error.strerror}") from None
        oldest_first = sorted(found, key=lambda name: found[name].st_mtime_ns)
        self.sizes = {name: found[name].st_size for name in oldest_first}
        self.nbytes = sum(self.sizes.values())
        self._make_room(0, ())

    def put(self, name: str, tensors: Mapping[str, Tensor], spared: Container[str]) -> bool:
        """Write a file, at the cost of the oldest ones that are not spared. Returns whether that worked."""
        if not self._make_room(HEADER_BYTES + sum(tensor.nbytes for tensor in tensors.values()), spared):
            return False
        draft = self.folder / _DRAFTS / name
        try:
            self._make_folders()  # the user may clear them away at any time
            save_file(dict(tensors), draft, FORMAT | {"sha256": _checksum(name, tensors)})
            draft.chmod(0o600)
            size = draft.stat().st_size
            draft.replace(self.folder / name)
        except (OSError, SafetensorError) as error:
            if not self._warned:
                logger.warning("Prefixes are not being kept in %s: %s", self.folder, error)
            self._warned = True
            with contextlib.suppress(OSError):
                draft.unlink()
            return False
        self.nbytes += size - self.sizes.get(name, 0)
        self.sizes[name], self._warned = size, False
        return True

    def get(self, name: str) -> dict[str, Tensor] | None:
        """Read a file. None if it has gone or is damaged, and then it is forgotten."""
        with contextlib.suppress(OSError, SafetensorError, RuntimeError, ValueError):
            with safe_open(self.folder / name, "pt") as file:
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
                metadata = file.metadata()
            if metadata == FORMAT | {"sha256": _checksum(name, tensors)}:
                return tensors
        logger.warning("%s is missing or damaged; its tokens will be computed again", self.folder / name)
        self._remove(name)
        return None

    def touch(self, names: Sequence[str]) -> list[str]:
        """Make these the newest, with the first of them the very last to go. Returns those that have gone."""
        now_ns = time.time_ns()
        for step, name in enumerate(reversed(names)):
            if name in self.sizes and os.path.exists(self.folder / name):
                self.sizes[name] = self.sizes.pop(name)
                with contextlib.suppress(OSError):
                    os.utime(self.folder / name, ns=(now_ns + 1000 * step,) * 2)
            else:
                self._remove(name)
        return [name for name in names if name not in self.sizes]

    def _make_folders(self) -> None:
        for path in (self.folder, self.folder / _DRAFTS):
            path.mkdir(0o700, parents=True, exist_ok=True)

    def _make_room(self, nbytes: int, spared: Container[str]) -> bool:
        while self.nbytes + nbytes > self.budget_bytes:
            if (oldest := next((name for name in self.sizes if name not in spared), None)) is None:
                return False
            self._remove(oldest)
        return True

    def _remove(self, name: str) -> None:
        self.nbytes -= self.sizes.pop(name, 0)
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()


def _checksum(name: str, tensors: Mapping[str, Tensor]) -> str:
    """A digest of the tensors and of the name, so that a sound file in another's place is found out."""
    digest = hashlib.sha256(name.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
