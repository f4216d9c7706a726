"""The page: its files, and the figures that it shows."""

import time
from dataclasses import asdict
from pathlib import Path

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.messages.stats import Stats
from lanewise.core.messages.summary import CostTable
from lanewise.server.exchange import Json

_ROOT = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types dompurify"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a link in a reply would be looked up before anyone clicked it
    "Cache-Control": "no-cache",
}
_FILES = {
    file.relative_to(_ROOT).as_posix(): (file.read_bytes(), _MEDIA_TYPES[file.suffix])
    for file in _ROOT.rglob("*")
    if file.suffix in _MEDIA_TYPES and file.is_file()
}


def page_file(name: str, status: int = 200) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    content, media_type = _FILES[name]
    return Response(content, status, _HEADERS, media_type)


def is_visit(scope: Scope) -> bool:
    """Whether a request is a browser's for the page, whose answer a person will read."""
    return scope.get("path") == "/" and "text/html" in Headers(scope=scope).get("accept", "")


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
