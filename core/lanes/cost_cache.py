"""Keeps cost tables on disk, so that only a first start calibrates. A file that cannot be used is timed again."""

import contextlib
import hashlib
import json
import logging
import math
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from lanewise.core.messages.summary import CostTable
from lanewise.core.options import cache_folder

logger = logging.getLogger(__name__)


def cached_costs(identity: object, calibrate: Callable[[], CostTable]) -> CostTable:
    """The costs from disk, or else calibrated and saved. `identity` is all that decides them, with a stable repr."""
    path = cache_folder() / "costs" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.json"
    if table := _read(path):
        return table
    table = calibrate()
    draft = path.with_suffix(f".{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(asdict(table)))
        draft.replace(path)
    except OSError as error:
        logger.warning("Round costs will be timed again at the next start, as they could not be saved: %s", error)
        with contextlib.suppress(OSError):
            draft.unlink()
    return table


def _read(path: Path) -> CostTable | None:
    try:
        saved = json.loads(path.read_text())
        rounds = {int(n): {int(rows): float(ms) for rows, ms in row.items()} for n, row in saved["rounds"].items()}
        drafts = {streams: float(saved["drafts"][str(streams)]) for streams in rounds}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    timed = rounds and all(row and all(0 < ms < math.inf for ms in row.values()) for row in rounds.values())
    return CostTable(rounds, drafts) if timed and all(0 <= ms < math.inf for ms in drafts.values()) else None
