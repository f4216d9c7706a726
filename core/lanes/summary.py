"""What was loaded, in a form that can cross to another process."""

from dataclasses import dataclass, field

from lanewise.core.lanes.costs import CostTable


@dataclass(frozen=True)
class Scoring:
    """What a host needs to compress prompts."""

    threshold: int  # in the target's tokens
    keep_ratio: float
    limit: int  # in the scorer's
    tokenizer: str = field(repr=False)  # the scorer's, as JSON


@dataclass(frozen=True)
class Summary:
    name: str
    family: str
    device: str
    vocab: int
    context: int
    parallel: int
    drafters: tuple[str, ...]
    file_bytes: int  # of the target's tensors, as stored
    weight_bytes: int  # on the device, a draft model's included
    state_bytes: int
    workspace_bytes: int
    cache_tokens: int  # shared by all streams
    costs: CostTable | None = None  # as calibrated; None without drafts, when there is nothing to price
    arithmetic: str = ""  # the build and the hardware; where they and the model agree, so do the logits
    scoring: Scoring | None = None  # if prompts are compressed
    longest_round_s: float = 0.0  # a generous bound, for telling a frozen loop from a slow one
