"""Refuses settings that would change a model's arithmetic, and that its loader never asked for.

Files carry many harmless keys, so one that is not known here is judged by its name: it is refused if that speaks of a
transform, a cap or a scale and its value is not neutral, and is otherwise ignored.
"""

import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lanewise.core.weights.checkpoint import Checkpoint


class _Rule(NamedTuple):
    feature: str
    keys: str  # a pattern for whole keys, in the spellings of both containers
    neutral: tuple[object, ...]  # the values that change nothing, alone or for each layer


_OFF, _ONE = (0, "", "none"), (0, 1)  # files write 0 for a factor that is not set, and False == 0

# A file's own scheme can stand under any name, as prism.hadamard.* does.
_TRANSFORM = _Rule(
    "a rotation or other transform of the weights",
    r"(.*[._])?(hadamard|fwht|quarot|spinquant|rotat(e|ed|ions?)|transforms?)([._].*)?",
    _OFF,
)
# These are for the model's own settings: under a GGUF's architecture, or in a config and its text or drafter section.
_RULES = (
    _Rule("a soft cap", r".*soft_?cap.*", _OFF),
    _Rule("a clamp", r"(.*[._])?(clamp(_.*)?|clip_qkv|qkv_clip|swiglu_limit)", _OFF),
    _Rule("ALiBi", r".*alibi.*", _OFF),
    _Rule("a temperature in attention", r"attention\.temperature_.*|attn_temperature_tuning|llama_4_scaling", _OFF),
    _Rule("this rope scaling", r"rope_scaling|rope\.scaling\.(alpha|yarn_log_multiplier)", _OFF),
    _Rule("this rope scaling", r"rope\.scaling\.attn_factor", _ONE),
    _Rule("this rope scaling", r"rope\.scaling\.yarn_ext_factor", (-1, 1)),
    _Rule("rope on adjacent values", r"rope_(interleaved?|traditional)", _OFF),
    _Rule("a layer without rope", r"attention\.rope_pattern|no_rope_layers", (1,)),
    _Rule("a scale", r"(.*[._])?(scale|scaling|multipliers?)|scale_(emb|depth)|.*routed_scaling_factor", _ONE),
    _Rule("this scale of attention", r"query_pre_attn_scalar", ()),
    _Rule("attention that is not causal", r"attention\.causal|is_causal", (True,)),
    _Rule("attention that is not causal", r"use_bidirectional_attention", _OFF),
    _Rule("a sliding window", r"attention\.sliding_window|attention_chunk_size", _OFF),
    _Rule("a window in only some layers", r"attention\.sliding_window_pattern", (1,)),
    _Rule("this kind of layer", r"layer_types", ("full_attention", "attention")),
    _Rule("sharing keys between layers", r"attention\.shared_kv_layers|num_kv_shared_layers", _OFF),
    _Rule("this activation", r"hidden_act(ivation)?|activation_function|output_gate_type", ("silu", "swish", "swiglu")),
    _Rule("this order of a block's parts", r"use_parallel_residual|parallel_(attn|block)|swin_norm", _OFF),
    _Rule("running layers more than once", r"num_loops", _ONE),
    _Rule("routing without normalised weights", r"expert_weights_norm|norm_topk_prob", (True,)),
    _Rule("routing by groups of experts", r"expert_group_count|n_group", _ONE),
    _Rule("this score of experts", r"expert_gating_func|scoring_func", (0, 1, "softmax")),
    _Rule("this order of value heads", r"ssm\.v_head_reordered", (True,)),
    _Rule("an adapter", r"adapters\.count", _OFF),
)
_OWN_SECTIONS = ("", "text_config.", "dflash_config.")
_ELSEWHERE = re.compile(r"(^|[._])(tokenizer|vision|visual|image|video|audio|init|initializer|loss|lr|grad)([._]|$)")
_ROUTING = re.compile("expert|route|topk|n_group|scoring_func")  # idle in a model without experts
_IN_WEIGHTS = ("weight_input", "weight_output")
_DEEPEST = 8  # of a config's sections


def refuse_unimplemented(checkpoint: Checkpoint, own_settings: bool) -> None:
    """For when the loader has read its settings. A drafter that takes its target's has no `own_settings`."""
    prefix = checkpoint.settings.prefix
    dense = not any("_exps" in name or ".experts." in name for name in checkpoint.tensors)
    for section, key, value in _entries(checkpoint.metadata):
        name, is_own = section + key, section in _OWN_SECTIONS and key.startswith(prefix)
        if (is_own and key in checkpoint.asked) or value is None or _ELSEWHERE.search(name):
            continue
        candidates = [] if isinstance(value, dict) else [(_TRANSFORM, name)]  # a section is judged by its entries
        if own_settings and is_own and not (dense and _ROUTING.search(key)):
            candidates += [(rule, key.removeprefix(prefix)) for rule in _RULES]
        for rule, text in candidates:
            if re.fullmatch(rule.keys, text, re.IGNORECASE | re.DOTALL) and not _is_neutral(value, rule):
                raise checkpoint.error(f"{rule.feature} is not supported ({name} is {reprlib.repr(value)})")


def _entries(values: Mapping[str, Any], section: str = "", depth: int = 0) -> Iterator[tuple[str, str, Any]]:
    for key, value in values.items():
        yield section, key, value
        if isinstance(value, dict) and depth < _DEEPEST and not (key == "transform_config" and _is_fused(value)):
            yield from _entries(value, f"{section}{key}.", depth + 1)


def _is_fused(transforms: dict[str, Any]) -> bool:
    """Whether compressed-tensors multiplied all its rotations into the weights, so that none is left to run."""
    groups = transforms.get("config_groups")
    if len(transforms) > 1 or not isinstance(groups, dict):
        return False
    uses = [group.get("apply") if isinstance(group, dict) else None for group in groups.values()]
    return all(
        isinstance(own, list) and all(isinstance(use, dict) and use.get("location") in _IN_WEIGHTS for use in own)
        for own in uses
    )


def _is_neutral(value: Any, rule: _Rule) -> bool:
    return all(item in rule.neutral for item in (value if isinstance(value, list | dict) else [value]))
