"""Reads the flags for steering, which are spelt as ds4 and llama.cpp spell them."""

import csv
import io
import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from lanewise.core.errors import SetupError
from lanewise.core.options import Options

_LARGEST_DEFLECTION = 100
_LARGEST_SCALE = 1e30  # well within float32
_BEYOND_ALL = 2**31


@dataclass(frozen=True)
class SteeringOptions:
    directions: Path | None
    attention: float  # the scales of those
    ffn: float
    control_vectors: tuple[tuple[Path, float | None], ...]  # with any scale that replaces the file's
    layers: range  # that those apply to

    @classmethod
    def of(cls, options: Options) -> "SteeringOptions":
        plain = [(_path(name), None) for name in _items("--control-vector", options.control_vector)]
        scaled = [_scaled(item) for item in _items("--control-vector-scaled", options.control_vector_scaled)]
        if options.control_vector_layer_range is not None and not (plain or scaled):
            raise SetupError("--control-vector-layer-range needs a --control-vector")
        file, layers = options.dir_steering_file, _layers(options.control_vector_layer_range)
        if file == "":
            raise SetupError("--dir-steering-file must name a file")
        return cls(_path(file) if file else None, *_deflections(options), (*plain, *scaled), layers)

    @property
    def steers(self) -> bool:
        return bool(self.directions or self.control_vectors)


def unsteered(options: Options) -> Options:
    names = (name for name in vars(options) if name.startswith(("dir_steering_", "control_vector")))
    return replace(options, **dict.fromkeys(names))  # type: ignore[arg-type]


def with_absolute_paths(options: Options) -> Options:
    """For a process with another working folder."""
    given = SteeringOptions.of(options)
    files = [(os.path.abspath(path), scale) for path, scale in given.control_vectors]
    return replace(
        options,
        dir_steering_file=os.path.abspath(given.directions) if given.directions else None,
        control_vector=_joined([name for name, scale in files if scale is None]),
        control_vector_scaled=_joined([f"{name}:{scale}" for name, scale in files if scale is not None]),
    )


def _deflections(options: Options) -> tuple[float, float]:
    """With neither scale, the feed-forward networks have 1. With one, the other is 0."""
    attention, ffn = options.dir_steering_attn, options.dir_steering_ffn
    for flag, scale in {"--dir-steering-attn": attention, "--dir-steering-ffn": ffn}.items():
        if scale is None:
            continue
        if options.dir_steering_file is None:
            raise SetupError(f"{flag} needs a --dir-steering-file")
        if not isinstance(scale, int | float) or not abs(scale) <= _LARGEST_DEFLECTION:
            raise SetupError(f"{flag} must be from -{_LARGEST_DEFLECTION} to {_LARGEST_DEFLECTION}, not {scale!r}")
    return (0.0, 1.0) if attention is None and ffn is None else (float(attention or 0), float(ffn or 0))


def _items(flag: str, text: str | None) -> list[str]:
    """Commas part them, except within double quotes."""
    try:
        items = [] if text is None else next(csv.reader([text])) or [""]
    except csv.Error:
        items = [""]
    if not all(items):
        raise SetupError(f"{flag} must name files, with commas between them, not {text!r}")
    return items


def _joined(items: list[str]) -> str | None:
    csv.writer(text := io.StringIO(), lineterminator="").writerow(items)
    return text.getvalue() or None


def _scaled(item: str) -> tuple[Path, float]:
    name, _, number = item.rpartition(":")
    try:
        scale = float(number)
    except ValueError:
        scale = math.nan
    if not name or not abs(scale) < _LARGEST_SCALE:
        raise SetupError(f"--control-vector-scaled takes FILE:SCALE, as in calm.gguf:0.8, not {item!r}")
    return _path(name), scale


def _layers(text: str | None) -> range:
    """Both ends count, and one of 0 or less is open."""
    if text is None:
        return range(_BEYOND_ALL)
    if not (ends := re.fullmatch(r"\s*(-?[0-9]{1,9})[\s,]+(-?[0-9]{1,9})\s*", str(text))):
        raise SetupError(f"--control-vector-layer-range takes a first and a last layer, not {text!r}")
    first, last = int(ends[1]), int(ends[2])
    if 0 < last < first:
        raise SetupError(f"--control-vector-layer-range {first} {last} ends before it starts")
    return range(max(first, 0), last + 1 if last > 0 else _BEYOND_ALL)


def _path(name: str) -> Path:
    return Path(os.path.expanduser(name))
