"""Parses a GGUF's header. Every count is checked against a limit before anything is allocated for it."""

import struct
from typing import Any

from lanewise.core.errors import ModelError
from lanewise.core.weights import pulsar
from lanewise.core.weights.checkpoint import Shape, TensorInfo
from lanewise.core.weights.formats import FORMATS, I32, Format
from lanewise.core.weights.mapped import Extent, MappedFile
from lanewise.core.weights.settings import Settings, refusal

# Several times what any published file needs.
_MAX_BYTES = 1 << 27
_MAX_ENTRIES = 1 << 17  # keys, and tensors
_MAX_ITEMS = 1 << 22  # in all arrays together
_MAX_AXES = 4

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_FORMATS = {form.ggml_id: form for form in (*FORMATS, I32)}
_PRIVATE_TYPES = {  # ids that have several meanings, or layouts that are not published, so even their size is unknown
    41: "ggml's Q1_0, in a file that is not pulsar's",
    42: "ggml's Q2_0 or Lucebox's TQ3_0, in a file that is not pulsar's",
    105: "Lucebox's 3 bits with a codebook for each expert",
    106: "Lucebox's 2 bits with a codebook for each expert",
}


def read_header(file: MappedFile) -> tuple[dict[str, Any], list[Extent]]:
    """The file's keys, and where it says that its tensors lie."""
    if file.data[:4] != b"GGUF":
        raise refusal(file.path, "not a GGUF file")
    cursor = _Cursor(file, at=4)
    version = cursor.scalar("I")
    if version not in (2, 3):
        which = "big-endian GGUF" if version >> 24 in (2, 3) else f"GGUF version {version}"
        raise refusal(file.path, f"{which} is not supported")
    tensor_count = cursor.count("Q", _MAX_ENTRIES, "tensors")
    key_count = cursor.count("Q", _MAX_ENTRIES, "keys")

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.string()
        if key in metadata:
            raise cursor.damaged(f"the key {key} appears twice")
        metadata[key] = cursor.value(key)
    tensors = [cursor.tensor() for _ in range(tensor_count)]

    alignment = Settings(str(file.path), metadata).integer("general.alignment", 32)
    if alignment.bit_count() != 1 or any(offset % alignment for *_, offset in tensors):
        raise cursor.damaged(f"its tensors do not keep to the alignment of {alignment}")
    start = cursor.at + -cursor.at % alignment
    layouts = pulsar.LAYOUTS if pulsar.is_pulsars([tensor[1:] for tensor in tensors]) else {}
    extents = [cursor.extent(name, shape, kind, start + at, layouts.get(kind)) for name, shape, kind, at in tensors]
    return metadata, extents


class _Cursor:
    def __init__(self, file: MappedFile, at: int) -> None:
        self.file, self.path, self.data, self.at = file, file.path, file.data, at
        self.end = min(len(file.data), _MAX_BYTES)
        self.items_left = _MAX_ITEMS

    def damaged(self, cause: str) -> ModelError:
        return refusal(self.path, f"the header is damaged: {cause}")

    def scalars(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack_from(layout, self.data, self._advance(struct.calcsize(layout)))

    def scalar(self, code: str) -> Any:
        return self.scalars(code, 1)[0]

    def count(self, code: str, limit: int, what: str) -> int:
        count: int = self.scalar(code)
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}")
        return count

    def string(self) -> str:
        (length,) = _LENGTH.unpack_from(self.data, self._advance(_LENGTH.size))
        start = self._advance(length)
        return self.data[start : self.at].decode(errors="replace")

    def value(self, key: str) -> Any:
        kind = self.scalar("I")
        if kind != _ARRAY:
            return self._values(key, kind, 1)[0]
        kind, count = self.scalar("I"), self.count("Q", self.items_left, f"items in {key}")
        self.items_left -= count
        return self._values(key, kind, count)

    def tensor(self) -> tuple[str, Shape, int, int]:
        """A tensor's name, shape, type and offset."""
        name = self.string()
        shape = self.scalars("Q", self.count("I", _MAX_AXES, f"axes for the tensor {name}"))[::-1]
        return name, shape, self.scalar("I"), self.scalar("Q")

    def extent(self, name: str, shape: Shape, ggml_id: int, start: int, layout: pulsar.Layout | None) -> Extent:
        info = TensorInfo(layout.format if layout else self._format(name, ggml_id), shape)
        if info.columns % info.format.block:
            raise self.damaged(f"the tensor {name} has rows that are not whole {info.format.name} blocks")
        place = name, info, self.file, start
        return pulsar.Rearranged(*place, layout) if layout else Extent(*place)

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _SCALARS:
            raise self.damaged(f"the key {key} has the unknown type {kind}")
        return list(self.scalars(_SCALARS[kind], count))

    def _format(self, name: str, ggml_id: int) -> Format:
        """Formats that are known but unsupported get this far, so that a refusal can name them."""
        if ggml_id in _FORMATS:
            return _FORMATS[ggml_id]
        if private := _PRIVATE_TYPES.get(ggml_id):
            raise refusal(self.path, f"the tensor {name} has the unsupported type {ggml_id} ({private})")
        from gguf import GGML_QUANT_SIZES

        for kind, sizes in GGML_QUANT_SIZES.items():
            if kind == ggml_id:
                return Format(kind.name, ggml_id, *sizes)
        raise refusal(self.path, f"the tensor {name} has the unknown type {ggml_id}")

    def _advance(self, size: int) -> int:
        start = self.at
        self.at += size
        if self.at > self.end:
            if self.at > _MAX_BYTES:
                raise self.damaged(f"it claims to run on to byte {self.at:,}")
            raise self.file.cut_short()
        return start
