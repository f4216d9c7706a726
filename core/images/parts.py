"""The image in a message's content part, whichever vendor's it is. No address is fetched, and no text names a file."""

import base64
import os
from collections.abc import Mapping
from urllib.parse import unquote

from PIL import Image

from lanewise.core.images.decoding import MAX_BYTES, BadImage, as_file

SCREENSHOT = "computer_screenshot"  # a tool's result, in whatever message it stands
_TYPES = ("image", "image_url", "input_image", SCREENSHOT)


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TYPES


def file_of(part: object) -> bytes:
    """The bytes of an image part's file. From Python, its `image` may also be those, a path or Pillow's image."""
    match part:
        case {"image_url": {"url": str(url)}} | {"image_url": str(url)} | {"image": str(url)} | {"url": str(url)}:
            return _from_url(url)
        case {"source": {"url": str(url)}}:
            return _from_url(url)
        case {"source": {"data": str(data)}} | {"data": str(data)}:
            return _from_url(data) if data.startswith("data:") else _from_base64(data)
        case {"image": bytes() | bytearray() as file}:
            return bytes(file)
        case {"image": os.PathLike() as path}:
            return read_file(path)
        case {"image": Image.Image() as image}:
            return as_file(image)
    raise BadImage("is not inline; send its file in base64, since none is stored here")


def read_file(path: os.PathLike[str]) -> bytes:
    """Enough of it to tell that it is too large."""
    try:
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadImage(f"cannot be read: {error.strerror}") from None


def _from_url(url: str) -> bytes:
    head, _, data = url.partition(",")
    if not (head[:5].lower() == "data:" and head[-7:].lower() == ";base64"):
        raise BadImage("is not inline; send it as data:image/png;base64,..., since no address is ever fetched")
    return _from_base64(unquote(data))


def _from_base64(data: str) -> bytes:
    """Either alphabet, with or without its padding and line breaks."""
    try:
        return base64.urlsafe_b64decode(data + "==")
    except ValueError:
        raise BadImage("is not valid base64") from None
