"""Decodes an image's file to what a viewer shows, within limits that are checked first."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

MAX_BYTES = 32 << 20
MAX_PIXELS = 1 << 26  # a photograph of 50 megapixels fits
MAX_RATIO = 200  # of the sides

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_LARGE = f"has more than the limit of {MAX_PIXELS:,} pixels"


class BadImage(Exception):
    """Its text completes a sentence that starts with the image."""


def pixel_count(file: bytes) -> int:
    """From the header alone. Raises for all that can be told from there."""
    with _opened(file) as image:
        return image.width * image.height


def decode(file: bytes) -> Image.Image:
    """The first frame, as 8-bit RGB."""
    with _opened(file) as image:
        return _as_shown(image)


def as_file(image: Image.Image) -> bytes:
    """A file that decodes to what this image shows."""
    with _refusing():
        _check_size(image)
        _as_shown(image.copy()).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


@contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    if len(file) > MAX_BYTES:
        raise BadImage(f"is larger than the limit of {MAX_BYTES >> 20} MiB")
    with _refusing(), Image.open(io.BytesIO(file), formats=_FORMATS) as image:
        _check_size(image)
        yield image


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except BadImage:
        raise
    except UnidentifiedImageError:
        raise BadImage("is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise BadImage(_TOO_LARGE) from None
    except MemoryError:
        raise BadImage("needs more memory than is free") from None
    except Exception as error:  # Pillow's decoders raise nothing narrower
        raise BadImage(f"is damaged: {' '.join(str(error).split()):.100}") from None


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(f"{_TOO_LARGE}: it is {image.width:,} by {image.height:,}")
    if not 0 < max(image.size) <= MAX_RATIO * min(image.size):
        raise BadImage(f"is {image.width:,} by {image.height:,}, and no side may be over {MAX_RATIO} times the other")


def _as_shown(image: Image.Image) -> Image.Image:
    """Upright, over white, and without the file's metadata. It may change its argument."""
    image.load()
    with suppress(ValueError, TypeError, SyntaxError, struct.error):  # a viewer passes over damaged EXIF data
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        image = _from_16_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(OSError, ImageCms.PyCMSError):  # a viewer passes over a damaged profile
            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    image.info = {}
    return image


def _from_16_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion of 16-bit grey would clip nearly all of it to white."""
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[levels == clear] = 255
    return Image.fromarray(grey)
