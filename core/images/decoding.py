"""Decodes an image's file to what a viewer shows, within limits that are checked first."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError

MAX_BYTES = 32 << 20
MAX_PIXELS = 1 << 26  # a photograph of 50 megapixels fits
MAX_RATIO = 200  # of the sides
NO_MEMORY = "needs more memory than is free"

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_NOTES = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_GREY_STEPS = {"L;2": (3, 85), "L;4": (15, 17)}  # by Pillow's name: the highest level, and the 8-bit value of one
_UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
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
        steps = _GREY_STEPS.get(str(image.tile[0][3])) if image.tile else None
        image.load()
        if steps and (clear := image.info.get("transparency")):  # Pillow scales the pixels, but not this
            image.info["transparency"] = (clear & steps[0]) * steps[1]
        return _as_shown(image)


def as_file(image: Image.Image) -> bytes:
    """A file that decodes to what this image shows."""
    with _refusing():
        _check_size(image)
        _as_shown(image.copy()).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


@contextmanager
def _opened(file: bytes) -> Iterator[ImageFile.ImageFile]:
    if len(file) > MAX_BYTES:
        raise BadImage(f"is larger than the limit of {MAX_BYTES >> 20} MiB")
    with _refusing(), Image.open(io.BytesIO(_without_notes(file)), formats=_FORMATS) as image:
        _check_size(image)
        yield image


def _without_notes(file: bytes) -> bytes:
    """A PNG without its texts and its profile. Pillow refuses the whole file if one is damaged, or over a megabyte."""
    kept, start, at = bytearray(), 0, len(_PNG)
    while file.startswith(_PNG) and (kind := file[at + 4 : at + 8]).isalpha() and kind != b"IEND":
        end = at + 12 + int.from_bytes(file[at : at + 4])
        if kind in _PNG_NOTES:
            kept += file[start:at]
            start = end
        at = end
    return bytes(kept) + file[start:]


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
        raise BadImage(NO_MEMORY) from None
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
        if (turn := _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            image = image.transpose(turn)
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
