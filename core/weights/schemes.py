"""What a config says of its weights' quantisation. It gives the method and sizes; the tensors give the rest."""

from collections.abc import Callable
from functools import partial

from lanewise.core.errors import ModelError
from lanewise.core.weights import integers, nvfp4
from lanewise.core.weights.gathered import Finder, Parts, Recipe
from lanewise.core.weights.integers import BITS, WHOLE_ROW, Grouping
from lanewise.core.weights.settings import Settings
from lanewise.core.weights.small_floats import Tile, fp8, holds_fp8, mxfp4

_MODELOPT = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
_COMPRESSED = ("float-quantized", "nvfp4-pack-quantized", "pack-quantized")
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0, "auto_round:auto_gptq": 1, "auto_round:gptqmodel": 0, "auto_round": 0}
_OLDER_NAMES = {
    "auto": "auto_round:auto_gptq",
    "auto_round:gptq": "auto_round:auto_gptq",
    "auto_round:awq": "auto_round:auto_awq",
}
_MOST_SIZES = 16  # of groups or blocks, in one config


def finder_for(quantization: Settings) -> Finder:
    """Refuses a method, or a setting of one, that is not read. Older exports of ModelOpt name no method."""
    method = quantization.text("quant_method", "modelopt" if quantization.get("quant_algo") else "unnamed method")
    if method not in _METHODS:
        raise _unsupported(quantization, method)
    return _METHODS[method](quantization)


def _unsupported(quantization: Settings, what: str) -> ModelError:
    return quantization.error(f"quantised safetensors ({what}) are not supported; use a GGUF or the original weights")


def _fp8(quantization: Settings) -> Finder:
    quantization.expect("fmt", "e4m3", feature="this kind of FP8")
    tiles = [] if quantization.get("weight_block_size") is None else [_tile(quantization, "weight_block_size")]

    def find(parts: Parts) -> Recipe | None:
        if parts.info.format.name == "I8" and parts.name.endswith(".weight"):
            return mxfp4(parts, parts.beside(".scale"))
        return fp8(parts, tiles) if holds_fp8(parts) else None

    return find


def _mxfp4(quantization: Settings) -> Finder:
    return lambda parts: mxfp4(parts, parts.beside("_scales")) if parts.name.endswith("_blocks") else None


def _modelopt(quantization: Settings) -> Finder:
    """Exports differ in what they quantise, so every matrix of bytes is taken for NVFP4, whatever the config lists."""
    mixed = quantization.text("quant_algo") == "MIXED_PRECISION"
    for layer in _sections(quantization, "quantized_layers") if mixed else [quantization]:
        if (algorithm := layer.text("quant_algo")) not in _MODELOPT:
            raise _unsupported(quantization, f"modelopt {algorithm}")

    def find(parts: Parts) -> Recipe | None:
        if parts.info.format.name == "U8" and parts.name.endswith(".weight"):
            return nvfp4.from_modelopt(parts)
        return fp8(parts, ()) if holds_fp8(parts) else None

    return find


def _compressed_tensors(quantization: Settings) -> Finder:
    """The groups' targets may overlap, so they are not read."""
    quantization.section("sparsity_config").expect("format", "dense", feature="sparse storage")
    quantization.expect("quantization_status", "compressed", "frozen", feature="a model that is not yet compressed")
    tiles, groupings = set[Tile](), set[Grouping]()
    for group in _sections(quantization, "config_groups"):
        if not (weights := group.section("weights")).values:
            continue
        if (form := group.text("format", quantization.text("format"))) not in (*_COMPRESSED, "mixed-precision"):
            raise _unsupported(quantization, f"compressed-tensors {form}")
        weights.expect("actorder", False, "weight", "static", feature="reordering the columns (act-order)")
        if weights.text("type", "int") == "int":
            weights.expect("num_bits", *BITS, feature="this width of integers")
            groupings.add(Grouping(weights.integer("num_bits"), _group_size(weights), weights.flag("symmetric", True)))
        elif weights.get("block_structure") is not None:
            tiles.add(_tile(weights, "block_structure"))
        elif weights.integer("num_bits") == 8:
            tiles.add((1, _group_size(weights)))
    _check_count(quantization, len(tiles) + len(groupings))

    def find(parts: Parts) -> Recipe | None:
        if not parts.name.endswith(".weight_packed"):
            return fp8(parts, tiles) if holds_fp8(parts) else None
        if parts.info.format.name == "U8":
            return nvfp4.from_compressed_tensors(parts)
        return integers.pack_quantized(parts, groupings)

    return find


def _gptq(quantization: Settings) -> Finder:
    """Columns stay in order if there is one group, or if the groups were fixed beforehand."""
    form = quantization.text("checkpoint_format", quantization.text("format", "gptq"))
    if quantization.get("is_marlin_format") or form not in ("gptq", "gptq_v2"):
        raise _unsupported(quantization, f"gptq {'marlin' if form == 'gptq' else form}")
    if _group_size(quantization) != WHOLE_ROW and not quantization.flag("static_groups", False):
        quantization.expect("desc_act", False, feature="reordering the columns (act-order)")
    return _in_words(quantization, form, "dynamic")


def _auto_round(quantization: Settings) -> Finder:
    """Older versions give the layout as the `backend`, and add the name of a kernel."""
    quantization.expect("data_type", "int", feature="this type of AutoRound")
    backend = quantization.text("backend", "auto")
    form = quantization.text("packing_format", backend if backend.startswith("auto_round:") else "auto")
    form = _OLDER_NAMES.get(":".join(form.split(":")[:2]), form)
    if form not in (*_ZERO_OFFSETS, "auto_round:auto_awq"):
        raise _unsupported(quantization, f"auto-round {form}")
    return _in_words(quantization, form, "extra_config")


def _awq(quantization: Settings) -> Finder:
    quantization.expect("version", "gemm", "GEMM", feature="this layout of AWQ")
    quantization.expect("format", "gemm", feature="this layout of AWQ")
    quantization.expect("backend", "autoawq", "auto", feature="this layout of AWQ")
    quantization.expect("bits", 4, feature="this width of integers")
    return _in_words(quantization, "awq", "extra_config")


def _in_words(quantization: Settings, form: str, overrides: str) -> Finder:
    """Single modules may have sizes of their own."""
    quantization.expect("bits", *BITS, feature="this width of integers")
    levels = [quantization, *_sections(quantization, overrides)]
    sizes = {_group_size(level) for level in levels if level is quantization or level.get("group_size") is not None}
    _check_count(quantization, len(sizes))
    read: Callable[[Parts], Recipe] = partial(integers.awq, sizes=sizes)
    if form in _ZERO_OFFSETS:
        symmetric = all(level.flag("sym", level is not quantization) for level in levels)
        read = partial(integers.gptq, sizes=sizes, symmetric=symmetric, zero_offset=_ZERO_OFFSETS[form])
    return lambda parts: read(parts) if parts.name.endswith(".qweight") else None


def _sections(settings: Settings, key: str) -> list[Settings]:
    """The objects in an object."""
    outer = settings.section(key)
    return [outer.section(name) for name, value in outer.values.items() if isinstance(value, dict)]


def _group_size(settings: Settings) -> int:
    return WHOLE_ROW if settings.get("group_size") in (None, -1) else settings.integer("group_size")


def _tile(settings: Settings, key: str) -> Tile:
    if len(sizes := settings.integers(key)) != 2 or min(sizes) < 1:
        raise settings.error(f"the setting {key} must be two positive numbers")
    return sizes[0], sizes[1]


def _check_count(quantization: Settings, count: int) -> None:
    if count > _MOST_SIZES:
        raise quantization.error(f"its quantization_config has {count:,} sizes of groups (at most {_MOST_SIZES})")


_METHODS: dict[str, Callable[[Settings], Finder]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "awq": _awq,
}
