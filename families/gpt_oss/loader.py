"""Builds gpt-oss from a GGUF or from safetensors."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lanewise.core.kernels.ops import Ops
from lanewise.core.model import Model
from lanewise.core.model.mixture import MixtureLoader
from lanewise.core.model.plain import Config
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.cuts import Cut, Gather
from lanewise.core.weights.loading import Dialect, Weights
from lanewise.core.weights.routed import ROUTER, Routed
from lanewise.families.gpt_oss.experts import unfused
from lanewise.families.gpt_oss.forward import Block, GptOss
from lanewise.families.gpt_oss.kernels import Glu

_STACKS = {f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")}
_NAMES = {"attn_sinks.weight": "self_attn.sinks", ROUTER: "mlp.router.weight"}
_NAMES |= {f"{ours}.bias": f"{theirs}_bias" for ours, theirs in _STACKS.items()}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_DEFAULTS = {"attention_bias": True, "head_dim": 64, "rms_norm_eps": 1e-5, "sliding_window": 128}
_GGUF = Dialect(lambda name: name.replace("ffn_norm", "post_attention_norm"))


def load(checkpoint: Checkpoint, ops: Ops) -> Model:
    defaults = _DEFAULTS | {"rope_theta": 150_000.0, "rope_parameters": _YARN}
    config = Config.read(checkpoint, yarn=True, routed=True, period=2, names=_NAMES, defaults=defaults)
    keys, glu = checkpoint.settings, Glu()
    if config.sliding_rotary:
        raise keys.error("a rope for each kind of layer is not supported")
    if checkpoint.dialect == "gguf":  # which has no key for where YaRN sets in
        config = replace(config, dialect=_GGUF, yarn=config.yarn and replace(config.yarn, whole_pairs=False))
        return Loader(config, Routed.from_gguf(keys), glu).load(checkpoint, ops)
    routed = Routed(keys.integer("num_local_experts"), keys.integer("num_experts_per_tok"), config.decoder.ffn_width)
    glu = Glu(keys.number("swiglu_alpha", glu.alpha), keys.number("swiglu_limit", glu.limit))
    return Loader(config, routed.checked(keys), glu).load(unfused(checkpoint), ops)


class Loader(MixtureLoader):
    def __init__(self, config: Config, routed: Routed, glu: Glu) -> None:
        super().__init__(replace(config, sinks=True, biased=(*config.biased, "ffn_gate_inp", *_STACKS)), routed)
        self.model = partial(GptOss, router=self.router, glu=glu)

    def cuts(self) -> dict[str, Cut | Gather]:
        """The experts' last biases are added after their products have been gathered."""
        return {name: cut for name, cut in super().cuts().items() if name != "ffn_down_exps.bias"}

    def block(self, weights: Weights, index: int, frequencies: Tensor) -> Block:
        gate, up, down = (weights.floats(f"{name}.bias") for name in _STACKS)
        plain = super().block(weights, index, frequencies)
        return Block(**vars(plain), gate_up_biases=torch.cat([gate, up], 1), down_biases=down)
