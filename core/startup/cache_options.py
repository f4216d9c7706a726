"""The cache that the options ask for: its types, its window and its rounding. Drafters keep the default."""

from collections.abc import Callable
from dataclasses import replace

import torch

from lanewise.core.errors import SetupError
from lanewise.core.family import Family
from lanewise.core.kernels.ops import Ops
from lanewise.core.model import Model
from lanewise.core.options import Options
from lanewise.core.state.cache_types import BLOCK, F32, TYPES
from lanewise.core.state.kinds import CacheFormat, Pages, Ring
from lanewise.core.weights.checkpoint import Checkpoint

Load = Callable[[Checkpoint, Ops], Model]


def cache_flags(options: Options) -> list[str]:
    """The flags for the cache that are given, with their values. They change a token's state, and so name it."""
    flags = {"cache-type-k": options.cache_type_k, "cache-type-v": options.cache_type_v, "fa-window": options.fa_window}
    given = [f"--{flag} {value}" for flag, value in flags.items() if value]
    return given + ["--cache-rounding"] * options.cache_rounding


def loader_for(family: Family, target: Checkpoint, options: Options) -> Load:
    """The family's loader, with or without rounding. Flags that do not apply to the family are refused."""
    if options.has_ranks and not family.splits:
        raise SetupError(
            f"--tensor-parallel does not apply to {target.name}: the {family.name} family does not declare how its "
            "tensors split; --target-gpus alone splits its layers"
        )
    load = family.load_rounded if options.cache_rounding else family.load
    if load is None:
        raise SetupError(f"--cache-rounding does not apply to {target.name}: the {family.name} family has no rounding")
    if family.load_rounded and (flags := cache_flags(replace(options, cache_rounding=False))):
        raise SetupError(
            f"{flags[0]} does not apply to the {family.name} family, which has a compressed cache of its own; "
            "--cache-rounding makes that smaller"
        )
    return load


def cache_format(model: Model, name: str, options: Options) -> CacheFormat:
    """How a model's keys and values are to be kept on its device. `name` is the model's, for refusals."""
    if not (flags := cache_flags(replace(options, cache_rounding=False))):
        return CacheFormat()
    caches = [kind for kind in model.state if isinstance(kind, Pages | Ring)]
    if not caches or not all(kind.head_size for kind in caches):
        raise SetupError(f"{flags[0]} does not apply to {name}, whose family declares no heads in its cache")
    default = F32 if model.ops.cache_type == torch.float32 else TYPES["f16"]
    keys, values = (TYPES[given] if given else default for given in (options.cache_type_k, options.cache_type_v))
    types = None if keys == values == default else (keys, values)
    if types and (sizes := [kind.head_size for kind in caches if kind.head_size % BLOCK]):
        raise SetupError(f"{flags[0]} needs heads of a multiple of {BLOCK} values, and {name}'s have {sizes[0]}")
    return CacheFormat(types, options.fa_window if options.fa_window < (options.context or model.max_context) else 0)
