"""What sets one plain decoder apart from another, and how that is read from either container."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from lanewise.core.kernels.ops import Sharpening
from lanewise.core.model.plain.forward import Activation
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.loading import HF_NAMES, Dialect, on_values, unpermuted
from lanewise.core.weights.rotary import Rotary, rope_section, scaling_of
from lanewise.core.weights.settings import Settings
from lanewise.core.weights.text_part import text_dialect, text_settings
from lanewise.core.weights.windows import FULL, SLIDING, for_kind, sliding_layers
from lanewise.core.weights.yarn import Yarn

ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling, as a GGUF holds it

_BIASES = {  # the projections that have one, by the config's key
    "attention_bias": ("attn_q", "attn_k", "attn_v", "attn_output"),
    "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down"),
}
_ACTIVATIONS: dict[str, Activation] = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu"}


@dataclass(frozen=True)
class Config:
    """A plain decoder's description. `read` finds what every file states alike, and a family sets the rest."""

    decoder: Decoder
    rotary: Rotary
    yarn: Yarn | None = None
    dialect: Dialect = Dialect()  # noqa: RUF009
    head_norms: bool = False  # an RMS norm on each query and key head
    window: int = 0  # tokens that attention sees; 0 for all
    no_rope: Collection[int] = ()  # the layers without positions
    rope_divisors: bool = False  # the file holds ROPE_DIVISORS
    scales: Mapping[str, float] = field(default_factory=dict)  # factors on matrices, by their names without a block
    sliding: Collection[int] | None = None  # the layers that have the window, if not all
    sliding_rotary: Rotary | None = None  # their rope, if it is not that of the others
    biased: Collection[str] = ()  # the projections with a bias, such as attn_q
    activation: Activation = "swiglu"
    post_norms: bool = False  # an RMS norm on what attention and the network add to the residual
    attention_scale: float = 0.0  # of the scores, in place of head_size ** -0.5
    attention_cap: float = 0.0  # a soft cap on the scores
    logit_cap: float = 0.0
    sinks: bool = False
    sharpening: Sharpening | None = None

    @classmethod
    def read(
        cls,
        checkpoint: Checkpoint,
        *,
        permuted: bool = False,
        yarn: bool = False,
        scaled: bool = False,
        routed: bool = False,
        sharpened: bool = False,
        period: int = 0,
        names: Mapping[str, str] = {},
        defaults: Mapping[str, Any] = {},
    ) -> Self:
        """The settings that every plain decoder has, from either container.

        `permuted` says that llama.cpp's converter moves the rows of Q and K, as it does a Llama's. `yarn` accepts that
        scaling. `scaled`, `routed` and `sharpened` accept what the family goes on to read: a scale of attention,
        experts, and sharpening. With a `period`, layers have a window but for the last of each so many, or as the file
        says. `names` are transformers' for tensors, where they depart from the usual. `defaults` are what transformers
        assumes where a config.json is silent.
        """
        keys = text_settings(checkpoint, defaults)
        if checkpoint.dialect == "gguf":
            config = cls._from_gguf(checkpoint, Decoder.from_gguf(checkpoint, scaled=scaled, routed=routed), yarn)
            config = replace(config, dialect=_unpermuting(config.decoder.head_size)) if permuted else config
        else:
            decoder = Decoder.from_hf(checkpoint, keys, scaled=scaled, plain=True)
            config = cls._from_hf((period and for_kind(keys, FULL)) or keys, decoder, yarn, sharpened)
            config = replace(config, dialect=text_dialect(checkpoint, _with_biases({**HF_NAMES, **names})))
        return config._with_windows(checkpoint, keys, period) if period else config

    @classmethod
    def _from_gguf(cls, checkpoint: Checkpoint, decoder: Decoder, yarn: bool) -> Self:
        keys = checkpoint.settings
        rotary = Rotary.from_gguf(keys, decoder.head_size, yarn)
        biased = [name for some in _BIASES.values() for name in some if f"blk.0.{name}.bias" in checkpoint.tensors]
        stretch = Yarn.from_gguf(keys) if keys.get("rope.scaling.type") == "yarn" else None
        return cls(decoder, rotary, stretch, biased=biased)

    @classmethod
    def _from_hf(cls, keys: Settings, decoder: Decoder, yarn: bool, sharpened: bool) -> Self:
        if keys.get("sliding_window"):
            keys.expect("use_sliding_window", False, feature="a sliding window")
        key, rope = "hidden_activation" if keys.get("hidden_activation") else "hidden_act", rope_section(keys)
        keys.get("hidden_act")  # which transformers passes over where there is the other
        keys.expect(key, *_ACTIVATIONS, feature="this activation")
        return cls(
            decoder,
            Rotary.from_hf(keys, decoder.head_size, yarn=yarn, sharpened=sharpened),
            Yarn.from_hf(rope) if scaling_of(rope) == "yarn" else None,
            biased=[name for flag, some in _BIASES.items() if keys.flag(flag, False) for name in some],
            activation=_ACTIVATIONS[keys.text(key, "silu")],
        )

    def _with_windows(self, checkpoint: Checkpoint, keys: Settings, period: int) -> Self:
        size, is_gguf = self.decoder.head_size, checkpoint.dialect == "gguf"
        if is_gguf:
            rotary = Rotary(size, base) if (base := keys.number_or("rope.freq_base_swa", 0)) else None
        else:
            rotary = Rotary.from_hf(own, size) if (own := for_kind(keys, SLIDING)) else None
        window = keys.integer("attention.sliding_window" if is_gguf else "sliding_window", 0, least=0)
        sliding = sliding_layers(checkpoint, keys, self.decoder.layers, period)
        return replace(self, window=window, sliding=sliding if window else (), sliding_rotary=rotary)

    def slides(self, index: int) -> bool:
        return bool(self.window) and (self.sliding is None or index in self.sliding)


def _with_biases(names: Mapping[str, str]) -> dict[str, str]:
    weights = {ours: theirs for ours, theirs in names.items() if theirs.endswith(".weight")}
    return {ours.replace(".weight", ".bias"): theirs[:-6] + "bias" for ours, theirs in weights.items()} | dict(names)


def _unpermuting(head_size: int) -> Dialect:
    bias = on_values(lambda values: values.view(-1, head_size // 2, 2).transpose(1, 2).reshape(1, -1))
    return Dialect(fixes=unpermuted(head_size) | {"attn_q.bias": bias, "attn_k.bias": bias})
