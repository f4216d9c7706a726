"""How Qwen3.5 takes an image: resized to whole tokens, as one frame whose tokens are placed on a grid."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lanewise.core.images.decoding import MAX_RATIO
from lanewise.core.images.processor import ImageProcessor, Pixels


@dataclass(frozen=True)
class Processor(ImageProcessor):
    slot = "<|image_pad|>"

    side: int  # of a token, in pixels
    least_pixels: int
    most_pixels: int

    @property
    def most_tokens(self) -> int:
        """A small or a thin image is rounded up, and so may pass `most_pixels`."""
        return max(self.most_pixels // self.side**2, 2 * self.least_pixels // self.side**2 + MAX_RATIO)

    def tokens(self, height: int, width: int) -> int:
        return height * width // self.side**2

    def size(self, height: int, width: int) -> tuple[int, int]:
        """What an image is resized to."""
        side = self.side
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.most_pixels:
            shrink = math.sqrt(height * width / self.most_pixels)
            rows, columns = (max(math.floor(length / shrink / side), 1) for length in (height, width))
        elif rows * columns * side**2 < self.least_pixels:
            stretch = math.sqrt(self.least_pixels / (height * width))
            rows, columns = (math.ceil(length * stretch / side) for length in (height, width))
        return rows * side, columns * side

    def fit(self, image: Image.Image) -> tuple[Pixels, tuple[str, ...]]:
        height, width = self.size(image.height, image.width)
        resized = image.resize((width, height), Image.Resampling.BICUBIC)
        return np.asarray(resized)[None], ("<|vision_start|>", "<|vision_end|>")

    def places(self, height: int, width: int) -> NDArray[np.int32]:
        return np.indices((1, height // self.side, width // self.side), np.int32).reshape(3, -1).T
