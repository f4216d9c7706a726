"""A file decodes to what a viewer shows, or is refused by its cause."""

import io
import random
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from lanewise.core.images.decoding import MAX_BYTES, BadImage, as_file, decode
from lanewise.core.images.parts import file_of as part_file
from tests.support.images import file_of, noise, url_of
from tests.support.mutation import CASES

WHITE = (255, 255, 255)
LONG = zlib.compress(bytes(2 << 20))


def flat(mode, colour):
    return Image.new(mode, (16, 16), colour)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def grey(bits, byte, *chunks):
    """A PNG whose rows repeat this byte, with further chunks before and after them."""
    header = chunk(b"IHDR", struct.pack(">IIB4x", 16, 16, bits))
    rows = chunk(b"IDAT", zlib.compress(bytes([0, *[byte] * 2 * bits]) * 16))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, rows, *chunks, chunk(b"IEND", b"")])


def claiming(width, height):
    """A PNG whose header has this size."""
    file = file_of(flat("L", 0))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (file_of(flat("RGBA", (0, 0, 0, 0))), WHITE),
        (file_of(flat("RGBA", (255, 0, 0, 128)), "WEBP", lossless=True), (255, 127, 127)),
        (file_of(flat("LA", (0, 51))), (204, 204, 204)),
        (file_of(flat("RGB", (9, 9, 9)), transparency=(9, 9, 9)), WHITE),
        (file_of(flat("P", 0), "GIF", transparency=0), WHITE),
        (file_of(flat("RGB", "blue"), "GIF", save_all=True, append_images=[flat("RGB", "red")]), (0, 0, 255)),
        (file_of(flat("L", 77)), (77, 77, 77)),
        (file_of(flat("1", 1)), WHITE),
        (file_of(flat("L", 77), exif=b"Exif\0\0damaged"), (77, 77, 77)),
        (grey(2, 0x55, chunk(b"tRNS", b"\0\1")), WHITE),
        (grey(4, 0x33, chunk(b"tRNS", b"\0\3")), WHITE),
        (grey(4, 0x33, chunk(b"tRNS", b"\0\2")), (51, 51, 51)),
        (grey(8, 77, chunk(b"zTXt", b"Raw profile type xmp\0\0" + LONG)), (77, 77, 77)),
        (grey(8, 77, chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LONG)), (77, 77, 77)),
        (grey(8, 77, chunk(b"iCCP", b"printer\0\0" + LONG)), (77, 77, 77)),
        (grey(8, 77, chunk(b"tEXt", b"transparency\0none"), chunk(b"tEXt", b"sum\0wrong")[:-1] + b"!"), (77, 77, 77)),
        (file_of(flat("I;16", 0x4080)), (64, 64, 64)),
        (file_of(flat("I;16", 0x4080), transparency=0x4080), WHITE),
        (file_of(flat("CMYK", (0, 255, 255, 0)), "JPEG", quality=100), (255, 0, 0)),
        (file_of(flat("CMYK", (0, 255, 255, 0)), "JPEG", quality=100, icc_profile=b"damaged"), (255, 0, 0)),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple) else "",
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(file, colour):
    assert (image := decode(file)).mode == "RGB"
    assert image.getpixel((8, 8)) == colour


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_rotated_photograph_is_turned_upright_once(kind):
    image, exif = noise(40, 24), Image.Exif()
    exif[0x0112] = 6
    upright = np.rot90(np.asarray(decode(file_of(image, kind))), -1)
    assert np.array_equal(decode(file_of(image, kind, exif=exif)), upright)
    assert np.array_equal(decode(as_file(decode(file_of(image, kind, exif=exif)))), upright)


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_obeyed_beside_a_tag_of_the_wrong_type(orientation):
    def photograph(*tags):
        tags = struct.pack("<HHII", 0x0112, 3, 1, orientation), *tags
        exif = b"".join([b"Exif\0\0II*\0", struct.pack("<IH", 8, len(tags)), *tags, bytes(4)])
        return file_of(noise(40, 24), "JPEG", exif=exif)

    upright, date_as_float = (
        ImageOps.exif_transpose(Image.open(io.BytesIO(photograph()))),
        struct.pack("<HHII", 0x0132, 11, 1, 8),
    )
    assert np.array_equal(decode(photograph(date_as_float)), upright)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (claiming(9000, 9000), "more than the limit of 67,108,864 pixels: it is 9,000 by 9,000"),
        (claiming(12_000, 12_000), "more than the limit"),
        (claiming(2**31 - 1, 2**31 - 1), "more than the limit"),
        (claiming(201, 1), "no side may be over 200 times the other"),
        (file_of(flat("L", 0)).ljust(MAX_BYTES + 1), "larger than the limit of 32 MiB"),
        (file_of(flat("L", 0), "BMP"), "not a PNG, JPEG, WebP or GIF"),
        (file_of(flat("L", 0), "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (b"", "not a PNG, JPEG, WebP or GIF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_past_a_limit_is_refused_before_it_is_decoded(monkeypatch, file, cause):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("it was decoded"))
    with pytest.raises(BadImage, match=cause):
        decode(file)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_decoded_or_refused_in_one_line(kind):
    rng, sound, outcomes = random.Random(0), file_of(noise(20, 20), kind), set()
    for _ in range(CASES):
        file = bytearray(sound[: rng.choice([len(sound), rng.randrange(1, len(sound))])])
        file[rng.randrange(len(file))] = rng.randrange(256)
        try:
            outcomes.add(decode(bytes(file)).mode)
        except BadImage as error:
            outcomes.add(str(error).isprintable())
    assert outcomes - {"RGB"} == {True}


def test_each_vendors_part_gives_the_same_file(tmp_path):
    (path := tmp_path / "a.png").write_bytes(file := file_of(noise(9, 9)))
    url, data = url_of(file), url_of(file).partition(",")[2]
    for part in [
        {"image_url": {"url": url}},
        {"image_url": url},
        {"source": {"type": "base64", "data": data}},
        {"data": data.rstrip("=").replace("+", "-").replace("/", "_")},
        {"data": f"{data[:76]}\n{data[76:]}"},
        {"image_url": quote(url, safe=":;,")},
        {"source": {"type": "base64", "data": url}},
        {"image": file},
        {"image": bytearray(file)},
        {"image": path},
    ]:
        assert part_file(part) == file
    assert np.array_equal(decode(part_file({"image": noise(9, 9)})), noise(9, 9))
    for part in [{"image": str(path)}, {"image_url": path.as_uri()}, {"file_id": "file-1"}, {"image_url": 7}]:
        with pytest.raises(BadImage, match="is not inline"):
            part_file(part)
