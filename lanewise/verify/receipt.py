"""What was checked, on what, and how it came out, as lines of plain text."""

from collections.abc import Sequence

import torch

from lanewise.core.build import build_name, hardware_name
from lanewise.core.lanes.summary import Summary
from lanewise.verify.checks import Result

_COLUMNS = "{:<27}  {:<8}  {:>7}  {:>5}  {:>8}  {:>7}  {:<12}  {}"


def heading(summary: Summary, random_weights: bool) -> list[str]:
    devices = [torch.device(name) for name in summary.device.split(", ")]
    return [
        f"Model     {summary.name} ({summary.family}{', random weights' if random_weights else ''})",
        f"Drafters  {', '.join(summary.drafters) or 'none'}",
        *(f"Device    {device} ({hardware_name(device)})" for device in devices),
        *(f"Build     {build}" for build in dict.fromkeys(map(build_name, devices))),
        "",
        _COLUMNS.format("check", "sampling", "streams", "rows", "accepted", "resumed", "token hash", "result"),
    ]


def line(result: Result) -> str:
    accepted = f"{result.accepted}/{result.drafted}" if result.drafted else "-"
    verdict = f"FAIL, {result.fault}" if result.fault else "pass"
    figures = result.streams, result.rows, accepted, result.cached or "-", result.token_hash
    return _COLUMNS.format(result.check, result.sampling, *figures, verdict)


def verdict(results: Sequence[Result]) -> str:
    if failed := sum(bool(result.fault) for result in results):
        return f"FAIL: {failed} of {len(results)} checks found a difference"
    return f"PASS: {len(results)} checks, {sum(result.rows for result in results):,} rows of logits equal bit for bit"
