"""What was loaded, in a form that can cross to another process."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lanewise.core.images.processor import ImageProcessor


@dataclass(frozen=True)
class CostTable:
    """What rounds cost, in milliseconds. Every width that can be admitted lies between two that were timed."""

    rounds: Mapping[int, Mapping[int, float]]  # by streams, then rows; all of a round but its drafting
    drafts: Mapping[int, float]  # by the streams that draft

    def lines(self) -> dict[str, str]:
        """For people: a line for each count of streams."""
        return {
            f"{streams} stream{'s' * (streams > 1)}": ", ".join(
                f"{rows}: {ms:.1f}" for rows, ms in sorted(timed.items())
            )
            + (f"; drafting adds {self.drafts[streams]:.1f}" if self.drafts[streams] else "")
            for streams, timed in sorted(self.rounds.items())
        }


@dataclass(frozen=True)
class Scoring:
    """What a client needs to compress prompts."""

    threshold: int  # in the target's tokens
    keep_ratio: float
    limit: int  # in the scorer's
    tokenizer: str = field(repr=False)  # the scorer's, as JSON


@dataclass(frozen=True)
class Summary:
    """A loaded model, its limits and its memory."""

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
    keeps_prefixes: bool = False
    images: ImageProcessor | None = None  # if the model has a tower
    ranks: int = 1  # of tensor parallelism; the bytes above are those of all
