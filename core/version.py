"""Names this build: the versions of its packages, and a hash of its source. It imports nothing heavy."""

import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent  # holds core/ and families/, in a checkout and once installed
_SOURCES = (".py", ".cu", ".cuh")


def version_of(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "(not installed)"


def build_name(compilers: Sequence[str]) -> str:
    """Lanewise's version and source, with those of torch and of the packages that compile a back end's kernels."""
    libraries = ", ".join(f"{name} {version_of(name)}" for name in ("torch", *compilers))
    return f"Lanewise {version_of('lanewise')} (source {source_hash(_own_sources())}), {libraries}"


@cache
def source_hash(files: tuple[Path, ...]) -> str:
    """Tells builds apart that have the same version. Line endings do not count."""
    return hashlib.sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()[:12]


@cache
def _own_sources() -> tuple[Path, ...]:
    return (*sources_in(_ROOT / "core"), *sources_in(_ROOT / "families"))


def sources_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.suffix in _SOURCES)
