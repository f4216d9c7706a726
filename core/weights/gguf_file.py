"""GGUF models, whole or split into shards."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from lanewise.core.weights import nvfp4
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.gathered import gather
from lanewise.core.weights.gguf_header import read_header
from lanewise.core.weights.mapped import MappedCheckpoint, MappedFile, index_extents
from lanewise.core.weights.pulsar import Rearranged
from lanewise.core.weights.settings import Settings, refusal

_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!0{5})\d{5})\.gguf")
_MMPROJ = re.compile(r"(?!\.)[^/]*mmproj[^/]*\.gguf")
_TYPE = re.compile(r"[-_.](b?f16|f32|q8_0)", re.IGNORECASE)
_COMPANION = re.compile(r"(?:^|/)(mtp|dflash|dspark|eagle)\d?(?:[-_.][^/]*|/[^/]*)\.gguf$", re.IGNORECASE)


def shard_names(filename: str) -> list[str]:
    """All the files of the model that this file is, or is a shard of."""
    if not (shard := _SHARD.fullmatch(filename)):
        return [filename]
    return [f"{shard['stem']}-{index + 1:05}-of-{shard['count']}.gguf" for index in range(int(shard["count"]))]


def model_name(filename: str) -> str:
    shard = _SHARD.fullmatch(filename)
    return PurePath(shard["stem"] if shard else filename.removesuffix(".gguf")).name


def gguf_models(filenames: Iterable[str]) -> list[str]:
    """The first file of each model among these. Vision towers and hidden files are not models."""
    files = [name for name in filenames if name.endswith(".gguf") and not PurePath(name).name.startswith(".")]
    return sorted({shard_names(name)[0] for name in files if "mmproj" not in name})


def mmproj_among(filenames: Iterable[str]) -> str | None:
    """The vision tower among these files. Of one in several types, that in 16 bits; of several towers, none."""
    towers = sorted(name for name in filenames if _MMPROJ.fullmatch(name))
    if len({_TYPE.sub("", name) for name in towers}) != 1:
        return None
    return next((name for name in towers if "f16" in name.lower()), towers[0])


def companion_kind(filename: str) -> str:
    """Such as "mtp", if a file's name or folder marks it as a drafter that comes with a model; otherwise empty."""
    companion = _COMPANION.search(filename)
    return companion[1].lower() if companion else ""


def without_companions(models: list[str]) -> list[str]:
    """Unless there is nothing else, as where a drafter is published by itself."""
    return [name for name in models if not companion_kind(name)] or models


def open_gguf(path: Path, name: str | None = None, mmproj: bool = False) -> Checkpoint:
    """With `mmproj`, the file must be a vision tower, and without, it must not."""
    shards = [path.with_name(filename) for filename in shard_names(path.name)]
    for shard in shards:
        if shard != path and not shard.exists():
            raise refusal(path, f"the shard {shard.name} is missing")
    headers = [read_header(MappedFile(shard)) for shard in shards]
    for index, (shard, (keys, _)) in enumerate(zip(shards, headers, strict=True)):
        _check_place(Settings(str(shard), keys, "split."), index, len(shards))

    metadata = headers[0][0]
    settings = Settings(str(path), metadata)
    if mmproj and metadata.get("general.architecture") != "clip":
        raise settings.error("this file is not an mmproj")
    if not mmproj and (kind := metadata.get("general.type")) in ("adapter", "imatrix", "mmproj"):
        raise settings.error(f"this file is an {kind}, not a model{'; give it as --mmproj' * (kind == 'mmproj')}")
    extents = index_extents(extent for _, extents in headers for extent in extents)
    if len(shards) > 1 and any(isinstance(extent, Rearranged) for extent in extents.values()):
        raise settings.error("pulsar's types are not supported in shards, since one without FP8 would pass for ggml's")
    if (expected := settings.integer("split.tensors.count", len(extents), least=0)) != len(extents):
        raise settings.error(f"its shards hold {len(extents)} tensors, but should hold {expected}")
    checkpoint = MappedCheckpoint(
        name=name or model_name(path.name),
        dialect="gguf",
        architecture=settings.text("general.architecture"),
        metadata=metadata,
        tensors={tensor: extent.info for tensor, extent in extents.items()},
        folder=None,
        extents=extents,
    )
    return gather(checkpoint, nvfp4.from_gguf)


def _check_place(split: Settings, index: int, count: int) -> None:
    own_index, own_count = split.integer("no", 0, least=0), split.integer("count", 0, least=0) or 1  # 0 once merged
    if (own_index, own_count) != (index, count):
        ending = f"-{own_index + 1:05}-of-{own_count:05}.gguf"
        raise split.error(f"this is shard {own_index + 1} of {own_count}, so its name must end in {ending}")
