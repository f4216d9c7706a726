"""How a family fits an image to its tower and to its prompts, and the form in which images reach the round loop."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lanewise.core.images.decoding import NO_MEMORY, BadImage, decode

Pixels = NDArray[np.uint8]  # RGB [height, width, 3], or with an axis of frames before those


@dataclass(frozen=True)
class Picture:
    """An image as a processor has fitted it: one frame or several, which the tower sees one at a time.

    Its pixels can be made again from its file, which is much smaller, so they may be left out.
    """

    file: bytes = field(repr=False)
    digest: bytes  # of the frames' shape and pixels
    height: int  # of each frame
    width: int
    texts: tuple[str, ...]  # that a prompt has before the first frame, between each two, and after the last
    pixels: Pixels | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Frame:
    """One frame of a picture, and the tokens of a prompt that its rows stand in for."""

    picture: Picture
    index: int
    start: int
    stop: int

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.picture.digest + self.index.to_bytes(4)).digest()


class ImageProcessor(ABC):
    """A family's is a frozen dataclass without weights, since clients use it in other processes."""

    slot: ClassVar[str]  # the token that a prompt holds for each of a frame's rows
    spaced: ClassVar[bool] = True  # if not, an image that opens a message replaces the template's space before that

    @property
    @abstractmethod
    def most_tokens(self) -> int:
        """Of any one frame."""

    @abstractmethod
    def tokens(self, height: int, width: int) -> int:
        """Of a frame of this size."""

    @abstractmethod
    def fit(self, image: Image.Image) -> tuple[Pixels, tuple[str, ...]]:
        """The frames of an RGB image, and the texts around them."""

    def places(self, height: int, width: int) -> NDArray[np.int32] | None:
        """[tokens, 3]: each one's position in time, height and width, counted from the frame's own.

        The text after it goes on from the highest. None if a frame's tokens are numbered as text is.
        """
        return None

    def picture(self, file: bytes) -> Picture:
        """Decode and fit an image. Raises `BadImage`."""
        try:
            pixels, texts = self.fit(decode(file))
        except MemoryError:
            raise BadImage(NO_MEMORY) from None
        digest = hashlib.sha256(repr(pixels.shape).encode())
        digest.update(np.ascontiguousarray(pixels).data)
        return Picture(file, digest.digest(), pixels.shape[1], pixels.shape[2], texts, pixels)
