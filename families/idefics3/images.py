"""How SmolVLM takes an image: stretched over a grid of square tiles, and then once more as a single one."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from lanewise.core.images.processor import ImageProcessor, Pixels

_AROUND = "<fake_token_around_image>"
_WHOLE = f"{_AROUND}<global-img>"


@dataclass(frozen=True)
class Processor(ImageProcessor):
    slot = "<image>"
    spaced = False

    tile: int  # pixels on a side
    tile_tokens: int
    longest: int  # side, which an image is first scaled to
    splits: bool

    @property
    def most_tokens(self) -> int:
        return self.tile_tokens

    def tokens(self, height: int, width: int) -> int:
        return self.tile_tokens

    def fit(self, image: Image.Image) -> tuple[Pixels, tuple[str, ...]]:
        """Each resizing rounds, so all three are made as they were in training."""
        tile, scaled = self.tile, _with_longest(image, self.longest)
        image = _resized(image, *(max(side + side % 2 * (side < self.longest), 1) for side in scaled))
        if self.splits:
            sides = _with_longest(image, math.ceil(max(image.size) / tile) * tile)
            image = _resized(image, *(max(math.ceil(side / tile), 1) * tile for side in sides))
        whole = np.asarray(_resized(image, tile, tile))[None]
        if not self.splits or image.size == (tile, tile):
            return whole, (_WHOLE, _AROUND)
        rows, columns = image.height // tile, image.width // tile
        tiles = np.asarray(image).reshape(rows, tile, columns, tile, 3).swapaxes(1, 2).reshape(-1, tile, tile, 3)
        texts = [
            "\n" * (row > 0 and column == 0) + f"{_AROUND}<row_{row + 1}_col_{column + 1}>"
            for row, column in np.ndindex(rows, columns)
        ]
        return np.concatenate([tiles, whole]), (*texts, f"\n\n{_WHOLE}", _AROUND)


def _with_longest(image: Image.Image, longest: int) -> tuple[int, int]:
    """Its width and height at that scale, rounded down."""
    ratio = image.width / image.height
    return (longest, int(longest / ratio)) if ratio >= 1 else (int(longest * ratio), longest)


def _resized(image: Image.Image, width: int, height: int) -> Image.Image:
    return image.resize((width, height), Image.Resampling.LANCZOS)
