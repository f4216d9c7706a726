"""A finished reply."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from lanewise.core.messages.request import Compression


@dataclass(frozen=True)
class Reply:
    text: str  # without the stop string or the token that ended it; empty if the model has no tokenizer
    token_ids: list[int]  # with them
    logprobs: list[float]  # of each token, under the unfiltered model
    finish_reason: Literal["stop", "length"]
    seed: int  # pass it again for the same reply
    cached_tokens: int  # of the prompt, which were not computed again
    rounds: int  # that gave this reply a token
    drafted: int
    accepted: int
    compression: Compression | None = None  # if the model read only parts of the prompt
