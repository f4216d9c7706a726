"""What a DFlash's tensors do not tell. The user's word comes first, then the file's, then a default."""

from dataclasses import dataclass, replace

from lanewise.core.drafters.dflash.sizes import Sizes
from lanewise.core.drafters.models import DrafterSettings
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.settings import Settings
from lanewise.core.weights.yarn import Yarn

_BLOCK_SIZE = 16
_EPS = 1e-6


@dataclass(frozen=True)
class Defaults:
    """What the drafters published for a family have in common."""

    mask_token: int
    rope_base: float
    taps: tuple[int, ...] = ()  # for a drafter that has so many; otherwise they are spread evenly
    window: int = 0  # of every layer
    causal: bool | None = None


NO_MASK = -1
NO_DEFAULTS = Defaults(NO_MASK, rope_base=1e6)  # for a family without published drafters; the base is Qwen3's


@dataclass(frozen=True)
class Config:
    layers: int
    taps: tuple[int, ...]
    block_size: int
    mask_token: int
    eps: float
    rope_base: float
    yarn: Yarn | None
    window: int  # 0 for none
    pattern: tuple[bool, ...] | None  # the layers that the window is for, where the file says
    causal: bool | None  # within a block, where the file says
    target_layers: int | None  # of the target that it was made for, as is the next
    vocab: int | None

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint, sizes: Sizes, target_layers: int, defaults: Defaults) -> "Config":
        """llama.cpp's keys stand right under the architecture, and the other converters' under `dflash.` within it."""
        keys, tokenizer = checkpoint.settings, Settings(checkpoint.name, checkpoint.metadata, "tokenizer.ggml.")
        keys.expect("rope.scaling.type", "none", "yarn", feature="this rope scaling")
        keys.expect("rope.dimension_count", sizes.head_size, feature="rope on part of a head")
        keys.expect_near("attention.scale", 0, sizes.head_size**-0.5, feature="this scale of attention")
        if keys.get("target_layers") is not None:
            taps = [layer - 1 for layer in keys.integers("target_layers")]  # these are the layers that the taps enter
        elif keys.get("dflash.target_layer_ids") is not None:
            taps = keys.integers("dflash.target_layer_ids")
        elif len(defaults.taps) == sizes.taps:
            taps = list(defaults.taps)
        else:
            taps = [1 + index * ((target_layers - 2) // max(sizes.taps - 1, 1)) for index in range(sizes.taps)]
        pattern = (True,) * sizes.layers if defaults.window else None
        if keys.get("attention.sliding_window_pattern") is not None:
            pattern = tuple(map(bool, keys.choices("attention.sliding_window_pattern", sizes.layers, True, False)))
        mask_token = tokenizer.integer("mask_token_id", defaults.mask_token, least=0)
        tokens = tokenizer.get("tokens")
        return cls(
            layers=keys.integer("block_count", sizes.layers),
            taps=tuple(taps),
            block_size=keys.integer("block_size", keys.integer("dflash.block_size", _BLOCK_SIZE)),
            mask_token=keys.integer("dflash.mask_token_id", mask_token, least=0),
            eps=keys.number("attention.layer_norm_rms_epsilon", _EPS),
            rope_base=keys.number("rope.freq_base", defaults.rope_base),
            yarn=Yarn.from_gguf(keys) if keys.get("rope.scaling.type") == "yarn" else None,
            window=keys.integer("attention.sliding_window", defaults.window, least=0),
            pattern=pattern,
            causal=defaults.causal if keys.get("attention.causal") is None else keys.flag("attention.causal"),
            target_layers=None,
            vocab=keys.integer("vocab_size", len(tokens) if isinstance(tokens, list) else 0) or None,
        )

    @classmethod
    def from_hf(cls, checkpoint: Checkpoint, sizes: Sizes, target_layers: int, defaults: Defaults) -> "Config":
        """A bare file has an empty config."""
        nested = checkpoint.settings.section("dflash_config").values
        stated = {key: value for key, value in nested.items() if value is not None}
        config = Settings(checkpoint.name, {**checkpoint.metadata, **stated}, asked=checkpoint.asked)
        config.expect("hidden_act", "silu", "swish", feature="this activation")
        config.expect("input_embedding_scale", 1, feature="a scaled embedding")
        config.expect("output_multiplier", 1, feature="scaling the logits")
        config.expect("final_logit_softcapping", 0, feature="capping the logits")

        rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        scaling = "type" if rope.get("rope_type") is None else "rope_type"
        rope.expect(scaling, "default", "yarn", feature="this rope scaling")
        for level in (config, rope):
            level.expect("partial_rotary_factor", 1, feature="rope on part of a head")
        if config.get("target_layer_ids") is not None:
            taps = config.integers("target_layer_ids")
        elif len(defaults.taps) == sizes.taps:
            taps = list(defaults.taps)
        else:
            taps = [round(1 + index * (target_layers - 4) / max(sizes.taps - 1, 1)) for index in range(sizes.taps)]
        pattern = (True,) * sizes.layers if defaults.window else None
        if config.get("layer_types") is not None:
            kinds = config.choices("layer_types", sizes.layers, "sliding_attention", "full_attention")
            pattern = tuple(kind == "sliding_attention" for kind in kinds)
        slides = config.flag("use_sliding_window", pattern is not None)
        causal = "causal" if config.get("is_causal") is None else "is_causal"
        return cls(
            layers=config.integer("num_hidden_layers", sizes.layers),
            taps=tuple(taps),
            block_size=config.integer("block_size", _BLOCK_SIZE),
            mask_token=config.integer("mask_token_id", defaults.mask_token, least=0),
            eps=config.number("rms_norm_eps", _EPS),
            rope_base=rope.number("rope_theta", config.number("rope_theta", defaults.rope_base)),
            yarn=Yarn.from_hf(rope) if rope.get(scaling) == "yarn" else None,
            window=config.integer("sliding_window", defaults.window, least=0) if slides else 0,
            pattern=pattern,
            causal=defaults.causal if config.get(causal) is None else config.flag(causal),
            target_layers=config.integer("num_target_layers", 0) or None,
            vocab=config.integer("vocab_size", 0) or None,
        )

    def overridden(self, settings: DrafterSettings) -> "Config":
        config = self
        if settings.window is not None:  # a pattern in which nothing slides would leave it without effect
            config = replace(config, window=settings.window, pattern=self.pattern if any(self.pattern or ()) else None)
        if settings.rope_base is not None:
            config = replace(config, rope_base=settings.rope_base)
        if settings.mask_token is not None:
            config = replace(config, mask_token=settings.mask_token)
        return config

    def slides(self, layer: int) -> bool:
        """Without a pattern, a window is for all layers but the last."""
        return self.window > 0 and (self.pattern[layer] if self.pattern else layer < self.layers - 1)

    def is_causal(self, layer: int) -> bool:
        return self.slides(layer) if self.causal is None else self.causal
