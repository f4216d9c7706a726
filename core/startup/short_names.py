"""Short names for published models, such as `qwen3.6-27b`. Each family lists its own."""

import os
from dataclasses import replace

from lanewise.core.options import Options


def resolved(options: Options) -> Options:
    """The options with a short name spelt out. A file of that name comes first, as does a drafter that is named."""
    name = options.target
    if not name or "/" in name or os.path.exists(name):
        return options
    from lanewise.core.family import families  # imports torch

    found = next((family.published[name.lower()] for family in families() if name.lower() in family.published), None)
    if found is None:
        return options
    own = options.drafter or options.synthetic_drafter or options.no_drafts
    return replace(options, target=found.target, drafter=options.drafter if own else found.drafter)
