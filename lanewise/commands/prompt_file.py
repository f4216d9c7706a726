"""Text as editors and shells save it."""

import codecs
from pathlib import Path

from lanewise.core.errors import RequestError

_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_prompt(path: Path) -> str:
    try:
        return decode_prompt(path.read_bytes(), str(path))
    except OSError as error:
        raise RequestError("prompt", f"cannot read {path}: {error.strerror}") from error


def decode_prompt(data: bytes, source: str) -> str:
    """UTF-8, or what a byte order mark says, with every line ending made a newline. Nothing is guessed."""
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    advice = "save it as UTF-8, or as UTF-16 with a byte order mark"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise RequestError("prompt", f"{source} is not {encoding.upper()} at byte {error.start}; {advice}") from None
    if "\0" in text:
        raise RequestError("prompt", f"{source} holds NUL characters; {advice}")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
