"""What to load and how to run it: the flags of the commands, and the arguments of `Engine`."""

import math
from dataclasses import dataclass

from lanewise.core.errors import SetupError

DEFAULT_CONTEXT = 8192
DEFAULT_BUDGET = 31  # with its root, a tree fills a round of 32 rows
DEFAULT_DISK_MIB = 16384


@dataclass(frozen=True)
class Options:
    target: str | None = None  # a GGUF file, a safetensors file or folder, or a hub name
    synthetic: str | None = None  # instead of a target: random weights at a published model's shapes
    drafter: str | None = None
    device: str = "auto"
    context: int | None = None  # tokens of prompt plus reply; by default 8,192 or the model's limit if lower
    parallel: int = 8  # streams in flight
    no_drafts: bool = False
    synthetic_drafter: str | None = None
    budget: int = DEFAULT_BUDGET  # the most nodes in a drafter's tree
    drafter_bits: int | None = None
    drafter_window: int | None = None
    drafter_rope_base: float | None = None
    drafter_mask_token: int | None = None
    no_prefix_cache: bool = False
    snapshot_memory: float | None = None  # GiB on the host; by default up to 4
    kv_cache_dir: str | None = None
    kv_cache_budget: int = DEFAULT_DISK_MIB
    cache_rounding: bool = False  # changes the output

    def __post_init__(self) -> None:
        if (self.target is None) == (self.synthetic is None):
            raise SetupError("name one model, with either --target or --synthetic")
        if self.drafter and self.synthetic_drafter:
            raise SetupError("name one drafter, with either --drafter or --synthetic-drafter")
        for name, least in {
            "context": 2,
            "parallel": 1,
            "budget": 1,
            "drafter_window": 0,
            "drafter_mask_token": 0,
            "kv_cache_budget": 1,
        }.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise SetupError(f"--{name.replace('_', '-')} must be at least {least}, not {value}")
        if self.snapshot_memory is not None and not 0 < self.snapshot_memory < math.inf:
            raise SetupError(f"--snapshot-memory must be above 0, not {self.snapshot_memory}")
        if self.no_prefix_cache and self.kv_cache_dir:
            raise SetupError("--kv-cache-dir keeps the prefix cache on disk, and --no-prefix-cache turns that off")
        if self.drafter_bits not in (None, 4, 8):
            raise SetupError(f"--drafter-bits must be 4 or 8, not {self.drafter_bits}")
        if self.drafter_rope_base is not None and not 1 < self.drafter_rope_base < math.inf:
            raise SetupError(f"--drafter-rope-base must be above 1, not {self.drafter_rope_base}")
