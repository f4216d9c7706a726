"""What was checked, on what, and how it came out, as lines of plain text."""

from collections.abc import Sequence

from lanewise.core.lanes.loop import Lanes
from lanewise.core.version import build_name
from lanewise.verify.checks import Result

_COLUMNS = "{:<27}  {:<8}  {:>7}  {:>5}  {:>8}  {:>7}  {:<12}  {}"


def heading(lanes: Lanes, random_weights: bool) -> list[str]:
    summary, backends = lanes.summary, [stage.model.ops for stage in lanes.runner.stages]
    return [
        f"Model     {summary.name} ({summary.family}{', random weights' if random_weights else ''})",
        f"Drafters  {', '.join(summary.drafters) or 'none'}",
        *(f"Device    {ops.device} ({ops.hardware})" for ops in backends),
        *([f"Ranks     {summary.ranks}, on {summary.device}"] if summary.ranks > 1 else []),
        *(f"Build     {build}" for build in dict.fromkeys(build_name(ops.compilers) for ops in backends)),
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
