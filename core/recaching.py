"""Gives a target the caches that the options ask for. Drafters declare their own, and so keep the default."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import torch

from lanewise.core.errors import SetupError
from lanewise.core.family import Family
from lanewise.core.kernels.ops import Attention, Ops
from lanewise.core.model import Model
from lanewise.core.options import Options
from lanewise.core.state.cache_types import BLOCK, F32, TYPES, Types, packing_of
from lanewise.core.state.kinds import Kind, Pages, Ring
from lanewise.core.weights.checkpoint import Checkpoint

Load = Callable[[Checkpoint, Ops], Model]


def cache_flags(options: Options) -> list[str]:
    """Those that are given, with their values. They change a token's state, and so name it."""
    flags = {"cache-type-k": options.cache_type_k, "cache-type-v": options.cache_type_v, "fa-window": options.fa_window}
    return [f"--{flag} {value}" for flag, value in flags.items() if value] + [
        "--cache-rounding"
    ] * options.cache_rounding


def loader_for(family: Family, target: Checkpoint, options: Options) -> Load:
    """The family's loader, under the options' cache types, window and rounding."""
    load = family.load_rounded if options.cache_rounding else family.load
    if load is None:
        raise SetupError(f"--cache-rounding does not apply to {target.name}: the {family.name} family has no rounding")
    flags = cache_flags(replace(options, cache_rounding=False))
    if flags and family.load_rounded:
        raise SetupError(
            f"{flags[0]} does not apply to the {family.name} family, which has a compressed cache of its own; "
            "--cache-rounding makes that smaller"
        )
    return partial(_recached, load, options) if flags else load


def _recached(load: Load, options: Options, checkpoint: Checkpoint, ops: Ops) -> Model:
    model, flag = load(checkpoint, ops), cache_flags(options)[0]
    caches = [kind for kind in model.state if isinstance(kind, Pages | Ring)]
    if not caches or not all(kind.head_size for kind in caches):
        raise SetupError(f"{flag} does not apply to {checkpoint.name}, whose family declares no heads in its cache")
    default = F32 if ops.cache_type == torch.float32 else TYPES["f16"]
    keys, values = (TYPES[name] if name else default for name in (options.cache_type_k, options.cache_type_v))
    types = None if keys == values == default else (keys, values)
    if types and (sizes := [kind.head_size for kind in caches if kind.head_size % BLOCK]):
        raise SetupError(f"{flag} needs heads of a multiple of {BLOCK} values, and {checkpoint.name}'s have {sizes[0]}")
    window = options.fa_window if options.fa_window < (options.context or model.max_context) else 0
    changed: Model = _replaced(model, {kind: _kind(kind, types, window) for kind in caches}, types)
    return changed


def _kind(kind: Pages | Ring, types: Types | None, window: int) -> Kind:
    if window and isinstance(kind, Pages):
        kind = Ring(kind.layers, kind.width, window, kind.head_size)
    if types is None:
        return kind
    return replace(kind, width=packing_of(types, kind.width // (2 * kind.head_size), kind.head_size).width, types=types)


def _replaced(value: Any, kinds: Mapping[Any, Kind], types: Types | None) -> Any:
    """With other kinds, and their types in each attention. Whatever holds neither stays the very same object."""
    if isinstance(value, Pages | Ring):
        return kinds[value]
    if isinstance(value, Attention):
        return replace(value, types=types)
    if isinstance(value, list | tuple):
        items = [_replaced(item, kinds, types) for item in value]
        return type(value)(items) if any(new is not old for new, old in zip(items, value, strict=True)) else value
    if is_dataclass(value) and not isinstance(value, type):
        members = {field.name: _replaced(getattr(value, field.name), kinds, types) for field in fields(value)}
        changes = {name: member for name, member in members.items() if member is not getattr(value, name)}
        return replace(value, **changes) if changes else value
    return value
