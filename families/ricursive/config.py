"""A Ripple's settings, and the tensors that they call for."""

from dataclasses import dataclass

from lanewise.core.kernels.ops import LARGEST_LIMIT
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.loading import in_blocks, role
from lanewise.core.weights.rotary import Rotary
from lanewise.core.weights.settings import Settings

GATE = "attn_gate.weight"
LAMBDA, OTHER_LAMBDA = "attn_vres_lambda.weight", "attn_value_res.weight"  # converters disagree

_NORMS = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
_PERIOD = 5  # the last layer of each five is full, where a file does not say


@dataclass(frozen=True)
class Config:
    decoder: Decoder
    rotary: Rotary  # of the sliding layers; the others have none
    sliding: tuple[bool, ...]
    window: int
    embedding_scale: float
    clamps: tuple[float, ...]  # for each layer; 0 for none
    gated: bool
    value_residual: bool

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> "Config":
        """No key announces the gate or the value residual. They are on if any block has their tensor."""
        keys, decoder = checkpoint.settings, Decoder.from_gguf(checkpoint)
        sliding = usual_pattern(decoder.layers)
        if keys.get("attention.sliding_window_pattern") is not None:
            sliding = tuple(map(bool, keys.choices("attention.sliding_window_pattern", decoder.layers, True, False)))
        keys.expect("attention.rope_pattern", list(sliding), feature="rope on other layers than the sliding ones")
        keys.expect("final_logit_softcapping", 0, feature="capping the logits")
        roles = set(map(role, checkpoint.tensors))
        return cls(
            decoder,
            Rotary.from_gguf(keys, decoder.head_size),
            sliding,
            window=keys.integer("attention.sliding_window") if any(sliding) else 0,
            embedding_scale=keys.number("embedding_scale", 1.0),
            clamps=_clamps(keys, "swiglu_clamp", decoder.layers),
            gated=GATE in roles,
            value_residual=bool(roles & {LAMBDA, OTHER_LAMBDA}),
        )._checked(keys)

    @classmethod
    def from_hf(cls, checkpoint: Checkpoint) -> "Config":
        config = checkpoint.settings
        decoder = Decoder.from_hf(checkpoint, config)
        sliding = usual_pattern(decoder.layers)
        if config.get("layer_types") is not None:
            kinds = config.choices("layer_types", decoder.layers, "sliding_attention", "full_attention")
            sliding = tuple(kind == "sliding_attention" for kind in kinds)
        config.expect("final_logit_softcapping", 0, feature="capping the logits")
        return cls(
            decoder,
            Rotary.from_hf(config, decoder.head_size),
            sliding,
            window=config.integer("sliding_window") if any(sliding) else 0,
            embedding_scale=config.number("embed_scale", 1.0),
            clamps=_clamps(config, "ffn_clamp_threshold", decoder.layers),
            gated=config.flag("use_gated_attention", True),
            value_residual=config.flag("use_valres", False),
        )._checked(config)

    def shapes(self) -> dict[str, Shape]:
        decoder = self.decoder
        block = decoder.attention_shapes() | decoder.ffn_shapes()
        block |= {f"{norm}.weight": (decoder.width,) for norm in _NORMS}
        block |= {f"attn_{part}_norm.weight": (decoder.head_size,) for part in "qk"}
        if self.gated:
            block[GATE] = block["attn_q.weight"]
        if self.value_residual:
            block[LAMBDA] = (1,)
        return decoder.outer_shapes() | in_blocks([block] * decoder.layers)

    def _checked(self, settings: Settings) -> "Config":
        if self.decoder.head_size % 16:
            raise settings.error(f"heads of {self.decoder.head_size} are not supported, only multiples of 16")
        if self.rotary.width != self.decoder.head_size:
            raise settings.error("rope on part of a head is not supported")
        return self


def usual_pattern(layers: int) -> tuple[bool, ...]:
    return tuple((index + 1) % _PERIOD != 0 for index in range(layers))


def _clamps(settings: Settings, key: str, layers: int) -> tuple[float, ...]:
    given = settings.get(key)
    limits = given if isinstance(given, list) else [0 if given is None else given] * layers
    if len(limits) != layers or not all(type(x) in (int, float) and 0 <= x <= LARGEST_LIMIT for x in limits):
        expected = f"a number from 0 to {LARGEST_LIMIT:g}, or a list of {layers} of them"
        raise settings.error(f"the setting {settings.prefix}{key} must be {expected}")
    return tuple(map(float, limits))
