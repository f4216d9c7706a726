"""The requests that the checks are made on, with their plain replies."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lanewise.core.errors import GenerationError, SetupError
from lanewise.core.lanes.loop import Lanes
from lanewise.core.messages.request import Request, Sampling
from lanewise.verify.tracing import Trace, solo, trace

# No penalty here tells a reply from its prompt, so part of a reply can be moved into the prompt.
SAMPLINGS: Mapping[str, Mapping[str, Any]] = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.9, "top_k": 64, "top_p": 0.95, "repetition_penalty": 1.05},
}
_PROMPTS = (250, 57, 1, 5, 120, 17, 2, 33)  # tokens; replies cross a page at 64 and a segment of attention at 256
_TEXT = "The ferry leaves at nine, and the next one leaves an hour later. "


@dataclass(frozen=True)
class Trial:
    lanes: Lanes
    plain: Sequence[Trace]  # one for each stream

    @classmethod
    def decode(cls, lanes: Lanes, sampling: str, streams: int, tokens: int) -> "Trial":
        """Requests that depend on the model and the context alone, each decoded plainly and by itself."""
        room = lanes.summary.context - tokens
        if room < 1:
            raise SetupError(f"--tokens {tokens} leaves no room for a prompt in a context of {lanes.summary.context}")
        requests = []
        for index, length in enumerate(_PROMPTS[:streams]):
            repeats = index % 2 == (sampling != "greedy")  # a lone seeded stream needs a reply that is left to chance
            prompt = _prompt(lanes, index, min(length, room), repeats)
            requests.append(Request(prompt, Sampling(index, **SAMPLINGS[sampling]), tokens, ignore_eos=True))
        plain = solo(lanes, requests)
        if error := next((found.error for found in plain if found.error), None):
            raise GenerationError(f"plain decoding failed, so there is nothing to compare with: {error}")
        return cls(lanes, plain)

    @property
    def requests(self) -> list[Request]:
        return [found.request for found in self.plain]

    def first(self, streams: int) -> "Trial":
        return Trial(self.lanes, self.plain[:streams])

    def run(
        self, lanes: Lanes, requests: Sequence[Request], arrivals: Sequence[int] = (), pauses: Sequence[int] = ()
    ) -> list[Trace]:
        """Keeps only the rows that a plain reply has: at a large vocabulary, each is a megabyte."""
        only = {context for found in self.plain for context in found.logits}
        return trace(lanes, requests, arrivals, only, pauses)


def _prompt(lanes: Lanes, seed: int, length: int, repeats: bool) -> tuple[int, ...]:
    """Random tokens, or a sentence over and over, which real drafters can be right about."""
    if repeats and lanes.tokenizer:
        return tuple(lanes.tokenizer.encode(_TEXT * length)[:length])
    return tuple(random.Random(seed).choices(range(lanes.summary.vocab), k=length))
