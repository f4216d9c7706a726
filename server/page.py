"""The page: its files, and the figures that it shows."""

import time
from dataclasses import asdict
from importlib.resources import files
from pathlib import PurePath

from starlette.exceptions import HTTPException
from starlette.responses import Response

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.messages.stats import Stats
from lanewise.core.messages.summary import CostTable
from lanewise.server.exchange import Json

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_FILES = {
    file.name: (file.read_bytes(), media_type)
    for file in (files("lanewise.server") / "static").iterdir()
    if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
}


def page_file(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    content, media_type = _FILES[name]
    return Response(content, headers=_HEADERS, media_type=media_type)


def lanes_report(engine: EngineClient, stats: Stats) -> Json:
    """Sizes and counts, never text. `at` is when the totals were true, in seconds: an idle loop's still are."""
    summary, streams = engine.summary, len(engine.stats.lanes)
    return {
        "name": summary.name,
        "device": summary.device,
        "context": summary.context,
        "parallel": summary.parallel,
        "drafters": summary.drafters,
        "cache_tokens": summary.cache_tokens,
        "failure": engine.outage,
        "at": stats.at if streams else time.monotonic(),
        "streams": streams,  # `lanes` has those that the caller may see
        "lanes": [asdict(lane) for lane in stats.lanes],
        "waiting": stats.waiting,
        "totals": asdict(stats.totals),
        "cache": asdict(stats.cache),
        "costs": _curves(stats.costs or summary.costs) if summary.costs else [],
    }


def _curves(costs: CostTable) -> list[Json]:
    return [
        {"streams": streams, "rows": sorted(timed), "ms": [timed[rows] for rows in sorted(timed)]}
        for streams, timed in sorted(costs.rounds.items())
    ]
