"""Puts a chat's images into its prompt. A template sees a mark for each, as plain text that no caller can guess."""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lanewise.core.errors import RequestError
from lanewise.core.images.processor import Frame, ImageProcessor, Picture
from lanewise.core.text.prompts.contents import Inline


@dataclass(frozen=True)
class ChatImages:
    processor: ImageProcessor
    pictures: Sequence[Picture]
    secret: str = field(default_factory=lambda: f"{secrets.randbits(128):039}")  # digits, which no template changes

    def mark(self, index: int, opens_message: bool) -> Inline:
        """What stands for a picture in a message."""
        return Inline(f"{self.secret}{index:05}{opens_message:d}")

    def encode(self, text: str, encode_text: Callable[[str], list[int]]) -> tuple[list[int], list[Frame]]:
        """The tokens of a prompt that holds marks, and its frames. Only a mark makes a frame, and no token does."""
        processor, tokens, frames = self.processor, list[int](), list[Frame]()
        if len(slot := encode_text(processor.slot)) != 1:
            raise RequestError("messages", f"this model's tokenizer lacks {processor.slot}, which images need")
        pending, *rest = re.split(rf"{self.secret}(\d{{5}})(\d)", text)
        for number, opens_message, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            picture = self.pictures[int(number)]
            if int(opens_message) and not processor.spaced:
                pending = pending.removesuffix(" ")
            for index, before in enumerate(picture.texts[:-1]):
                tokens += encode_text(pending + before)
                start, pending = len(tokens), ""
                tokens += slot * processor.tokens(picture.height, picture.width)
                frames.append(Frame(picture, index, start, len(tokens)))
            pending = picture.texts[-1] + following
        return tokens + encode_text(pending), frames
