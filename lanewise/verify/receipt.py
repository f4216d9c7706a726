"""What was checked, on what, and how it came out, as lines of plain text."""

import hashlib
import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from lanewise import core, families
from lanewise.core.lanes.summary import Summary
from lanewise.verify.checks import Result

_COLUMNS = "{:<27}  {:<8}  {:>7}  {:>5}  {:>8}  {:<12}  {}"


def heading(summary: Summary, random_weights: bool) -> list[str]:
    device = torch.device(summary.device)
    on_gpu = device.type == "cuda"
    chip = torch.cuda.get_device_name(device) if on_gpu else platform.machine()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton" if on_gpu else "numba"))
    return [
        f"Model     {summary.name} ({summary.family}{', random weights' if random_weights else ''})",
        f"Drafters  {', '.join(summary.drafters) or 'none'}",
        f"Device    {summary.device} ({chip})",
        f"Build     Lanewise {version('lanewise')} (source {_source_hash()}), {libraries}",
        "",
        _COLUMNS.format("check", "sampling", "streams", "rows", "accepted", "token hash", "result"),
    ]


def line(result: Result) -> str:
    accepted = f"{result.accepted}/{result.drafted}" if result.drafted else "-"
    verdict = f"FAIL, {result.fault}" if result.fault else "pass"
    figures = result.streams, result.rows, accepted, result.token_hash
    return _COLUMNS.format(result.check, result.sampling, *figures, verdict)


def verdict(results: Sequence[Result]) -> str:
    if failed := sum(bool(result.fault) for result in results):
        return f"FAIL: {failed} of {len(results)} checks found a difference"
    return f"PASS: {len(results)} checks, {sum(result.rows for result in results):,} rows of logits equal bit for bit"


def _source_hash() -> str:
    """Tells builds apart that have the same version. Line endings do not count."""
    files = [file for package in (core, families) for file in sorted(Path(package.__path__[0]).rglob("*.py"))]
    return hashlib.sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()[:12]
