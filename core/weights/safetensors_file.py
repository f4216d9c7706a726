"""Hugging Face models: a config.json beside one safetensors file or several."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from lanewise.core.weights.checkpoint import Checkpoint, TensorInfo
from lanewise.core.weights.formats import FLOAT_TYPES, I32, I64, Format
from lanewise.core.weights.gathered import Finder, gather
from lanewise.core.weights.mapped import Extent, MappedCheckpoint, MappedFile, index_extents
from lanewise.core.weights.schemes import finder_for
from lanewise.core.weights.settings import Settings, refusal

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
QUANT_CONFIG = "hf_quant_config.json"  # where older exports of ModelOpt say how they are quantised
IMAGE_CONFIG, PROCESSOR_CONFIG = "preprocessor_config.json", "processor_config.json"

_ADAPTER = "adapter_model.safetensors"
_MAX_JSON_BYTES = 1 << 25
_MAX_JSON_ITEMS = 1 << 21
_MAX_AXES = 8
# What trainers' wrappers put before every name, and the `language_model.` that some versions of transformers repeat.
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.|base_model\.model\.)+|(?<=language_model\.)(language_model\.)+")

# Types that no back end reads are described too, so that a refusal can name them.
_OTHER_TYPES = {1: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0", 2: "U16 I16", 4: "U32", 8: "U64 F64"}
_FORMATS = {name: Format(name, -1, 1, size) for size, names in _OTHER_TYPES.items() for name in names.split()}
_FORMATS |= {form.name: form for form in (*FLOAT_TYPES, I32, I64)}


def open_safetensors(path: Path, name: str | None = None) -> Checkpoint:
    """`path` is the model's folder, or its file, or any of its shards.

    Without a config it has no settings and no architecture, which is enough for some drafters.
    """
    folder = path if path.is_dir() else path.parent
    is_bare = not (folder / CONFIG).exists()
    config = Settings(str(path), {}) if is_bare else read_config(folder / CONFIG, str(path))
    files = _weight_files(path, folder)
    if files[0].name == _ADAPTER:
        raise config.error("this is an adapter, not a model; merge it into the model that it was trained on")
    listed = (extent for file in files for extent in read_header(MappedFile(file)))
    extents = index_extents(replace(extent, name=_WRAPPERS.sub("", extent.name)) for extent in listed)
    has_own_name = files == [path] and path.name != WEIGHTS
    checkpoint = MappedCheckpoint(
        name=name or (path.stem if has_own_name else _folder_name(folder)),
        dialect="hf",
        architecture="" if is_bare else config.text("model_type"),
        metadata=config.values,
        tensors={tensor: extent.info for tensor, extent in extents.items()},
        folder=folder,
        extents=extents,
    )
    find = _finder(config, folder)
    return gather(checkpoint, find) if find else checkpoint


def read_config(path: Path, model: str) -> Settings:
    """Refuses a config whose weights are quantised in a way that is not read."""
    config = Settings(model, _read_json(path))
    _finder(config, path.parent)
    return config


def read_image_settings(checkpoint: Checkpoint) -> Settings:
    """Those of a model's image processor, which newer folders keep inside their processor's. Empty if it has none."""

    def read(name: str) -> Settings:
        path = checkpoint.folder and checkpoint.folder / name
        return Settings(checkpoint.name, _read_json(path) if path and path.exists() else {})

    nested = read(PROCESSOR_CONFIG).section("image_processor")
    return nested if nested.values else read(IMAGE_CONFIG)


def indexed_shards(index: Path) -> list[str]:
    """The names of the files that an index lists."""
    names = Settings(str(index), _read_json(index)).section("weight_map").values.values()
    if not names or not all(isinstance(name, str) and name == Path(name).name for name in names):
        raise refusal(index, "its weight_map must name files in its own folder")
    return sorted(set(names))


def _finder(config: Settings, folder: Path) -> Finder | None:
    """None if the weights are not quantised."""
    places = [level.section("quantization_config") for level in (config, config.section("text_config"))]
    if not any(place.values for place in places) and (folder / QUANT_CONFIG).exists():
        places = [Settings(config.model, _read_json(folder / QUANT_CONFIG)).section("quantization")]
    return next((finder_for(place) for place in places if place.values), None)


def _folder_name(folder: Path) -> str:
    """A snapshot in the hub's cache is named by a hash, so it goes by its repository."""
    absolute = Path(os.path.abspath(folder))
    repository = absolute.parent.parent.name
    if absolute.parent.name == "snapshots" and repository.startswith("models--"):
        return repository.removeprefix("models--").replace("--", "/")
    return absolute.name


def _weight_files(path: Path, folder: Path) -> list[Path]:
    if path == folder and (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if (folder / INDEX).exists():
        shards = [folder / name for name in indexed_shards(folder / INDEX)]
        if path == folder or path in shards:
            for shard in shards:
                if not shard.exists():
                    raise refusal(folder, f"the shard {shard.name} is missing")
            return shards
    files = sorted(folder.glob("*.safetensors")) if path == folder else [path]
    if len(files) != 1:
        raise refusal(folder, f"the folder holds neither {WEIGHTS} nor {INDEX}")
    return files


def read_header(file: MappedFile) -> list[Extent]:
    start = 8 + int.from_bytes(file.data[:8], "little")
    if start > _MAX_JSON_BYTES:
        raise refusal(file.path, "not a safetensors file")
    if start > len(file.data):
        raise file.cut_short()
    header = _parse_json(file.path, file.data[8:start])
    return [_extent(file, start, name, entry) for name, entry in header.items() if name != "__metadata__"]


def _extent(file: MappedFile, start: int, name: str, entry: object) -> Extent:
    match entry:
        case {"dtype": str(dtype)} if dtype not in _FORMATS:
            raise refusal(file.path, f"the tensor {name} has the unknown type {dtype}")
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [first, last]} if len(shape) <= _MAX_AXES:
            info = TensorInfo(_FORMATS[dtype], tuple(shape))
            if all(type(n) is int and 0 <= n < 2**63 for n in (*shape, first, last)) and last - first == info.nbytes:
                return Extent(name, info, file, start + first)
    raise refusal(file.path, f"the header is damaged: the type, shape and offsets of the tensor {name} do not agree")


def _read_json(path: Path) -> dict[str, Any]:
    return _parse_json(path, MappedFile(path).data[:_MAX_JSON_BYTES])


def _parse_json(path: Path, text: bytes) -> dict[str, Any]:
    if sum(map(text.count, (b",", b"[", b"{"))) > _MAX_JSON_ITEMS:  # an item of 3 bytes can take 60 once parsed
        raise refusal(path, f"its JSON is damaged: it holds more than {_MAX_JSON_ITEMS:,} items")
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise refusal(path, f"its JSON is damaged: {error}") from error
    if not isinstance(parsed, dict):
        raise refusal(path, "its JSON is not an object")
    return parsed
