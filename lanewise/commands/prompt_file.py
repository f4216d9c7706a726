"""Reads a prompt from a file or a pipe."""

import io
import json
import os
from pathlib import Path

from lanewise.core.errors import RequestError


def read_prompt(path: Path) -> str:
    try:
        return decode_prompt(Path(os.path.expanduser(path)).read_bytes(), str(path))
    except OSError as error:
        raise RequestError("prompt", f"cannot read {path}: {error.strerror}") from error


def decode_prompt(data: bytes, source: str) -> str:
    """The text of UTF-8, UTF-16 or UTF-32, with every line ending made a newline."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        cause = f"is not {error.encoding.upper()} at byte {error.start}"
        raise RequestError("prompt", f"{source} {cause}; save it as UTF-8") from None
    if "\0" in text:
        raise RequestError("prompt", f"{source} holds NUL characters; save it as UTF-8")
    return text
