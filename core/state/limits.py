"""The bounds that memory is planned for, and that every round stays within."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

WIDE_OUTPUTS = 8  # rows of logits in the recording of a wide round


@dataclass(frozen=True)
class Limits:
    streams: int
    context: int  # tokens of one stream
    cache_tokens: int  # tokens of all streams together
    rows: int  # in a round
    drafts: int  # draft rows in a round
    depth: int  # drafts on one path
    outputs: int  # rows of logits in a round
    mixed_rows: int = 0  # prompt rows in a round that streams are decoding in
    recorded: int = sys.maxsize  # rows in a round that is recorded; each recording holds on to its logits

    def recorded_of(self, buckets: Sequence[int]) -> list[int]:
        return [rows for rows in buckets if rows <= min(self.rows, self.recorded)]
