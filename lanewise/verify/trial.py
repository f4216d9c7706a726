"""The requests that the checks are made on, with their plain replies."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from lanewise.core.errors import GenerationError, SetupError
from lanewise.core.images.decoding import as_file
from lanewise.core.images.processor import Frame, ImageProcessor, Picture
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
        return cls._of(lanes, requests)

    @classmethod
    def decode_images(cls, lanes: Lanes, processor: ImageProcessor, sampling: str, tokens: int) -> "Trial":
        """The same with images. The first two prompts differ in their pixels alone, and the third has two images."""
        one, other, tall = (_noise(processor, *picture) for picture in ((0, 300, 200), (1, 300, 200), (2, 190, 410)))
        requests = []
        for index, parts in enumerate([(70, one, 5), (70, other, 5), (tall, 3, one, 1)][: lanes.summary.parallel]):
            prompt, frames = list[int](), []
            for part in parts:
                if isinstance(part, int):
                    prompt += _prompt(lanes, part, part, repeats=False)
                else:  # its last frame will do, since the tower sees each by itself
                    stop = len(prompt) + processor.tokens(part.height, part.width)
                    frames.append(Frame(part, len(part.texts) - 2, len(prompt), stop))
                    prompt += [0] * frames[-1].tokens
            if len(prompt) + tokens > lanes.summary.context:
                raise SetupError(f"checking images needs --context {len(prompt) + tokens} or more, or else --no-mmproj")
            drawing = Sampling(index, **SAMPLINGS[sampling])
            requests.append(Request(tuple(prompt), drawing, tokens, ignore_eos=True, frames=tuple(frames)))
        return cls._of(lanes, requests)

    @classmethod
    def _of(cls, lanes: Lanes, requests: Sequence[Request]) -> "Trial":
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


def _noise(processor: ImageProcessor, seed: int, width: int, height: int) -> Picture:
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return processor.picture(as_file(Image.fromarray(pixels)))


def _prompt(lanes: Lanes, seed: int, length: int, repeats: bool) -> tuple[int, ...]:
    """Random tokens, or a sentence over and over, which real drafters can be right about."""
    if repeats and lanes.tokenizer:
        return tuple(lanes.tokenizer.encode(_TEXT * length)[:length])
    return tuple(random.Random(seed).choices(range(lanes.summary.vocab), k=length))
