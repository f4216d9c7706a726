"""Drafts that a stream's grammar, or the end of its budget for reasoning, dictates."""

import contextlib
from collections.abc import Mapping

from lanewise.core.errors import GenerationError
from lanewise.core.lanes.drafts import Drafter, Node, Prices, chain
from lanewise.core.lanes.stream import Stream

_RATE = 0.9  # the text is certain, but the model may cut it into other tokens


class ForcedDrafter(Drafter):
    """Drafts the text that a stream's guide will force."""

    name = "grammars"

    def propose(self, depths: Mapping[Stream, int], prices: Prices) -> dict[Stream, list[Node]]:
        forests = {}
        for stream, depth in depths.items():
            with contextlib.suppress(GenerationError):  # the stream meets it again at its next token
                forests[stream] = chain(stream.guide.forced()[:depth], _RATE)
        return forests
