"""The limits that a container, or any other control group, sets on this process: cgroup v1 and v2."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")
_MEMORY_FILES = (  # a limit, the use, and what the names of a whole subtree's figures in memory.stat begin with
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),  # beyond it, the group is slowed to a crawl
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def cpu_quota() -> float:
    """How many processors' worth of time the process may use; infinite without a quota."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def memory_left() -> float:
    """The bytes that the process may still take; infinite without a limit. The file cache counts as free."""
    rooms = [math.inf]
    for group in _groups("memory"):
        for limit, usage, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                most, used = (int((group / file).read_text()) for file in (limit, usage))
                rooms.append(max(most - max(used - _file_cache(group, prefix), 0), 0))
    return min(rooms)


def _file_cache(group: Path, prefix: str) -> int:
    """Without shared memory and tmpfs, which cannot be dropped."""
    names = (f"{prefix}active_file", f"{prefix}inactive_file")
    return sum(int(line.split()[1]) for line in _lines(group / "memory.stat") if line.startswith(names))


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's group and of those above it, whose limits hold too, as far as they are mounted."""
    memberships = [line.split(":", 2) for line in _lines(_PROC / "cgroup")]
    paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in _lines(_PROC / "mountinfo"):
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            own = paths.get("" if kind == "cgroup2" else controller, PurePosixPath(root))
            inner = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, part) for part in (inner, *inner.parents))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []
