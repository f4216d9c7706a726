"""Short names for published models, such as `qwen3.6-27b`. Each family lists its own."""

import os
from dataclasses import dataclass, replace

from lanewise.core.options import Options


@dataclass(frozen=True)
class Published:
    target: str  # hub names
    drafter: str | None = None


def resolved(options: Options) -> Options:
    """A file or folder of that name comes first, and so does a drafter that the user names."""
    name = options.target
    if not name or "/" in name or os.path.exists(name):
        return options
    from lanewise.core.family import families  # imports torch

    found = next((family.published[name.lower()] for family in families() if name.lower() in family.published), None)
    if found is None:
        return options
    own = options.drafter or options.synthetic_drafter or options.no_drafts
    return replace(options, target=found.target, drafter=options.drafter if own else found.drafter)
