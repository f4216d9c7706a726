"""The published models' shapes and types, for measuring speed on random weights."""

from functools import partial

from lanewise.core.drafters import dflash2
from lanewise.core.drafters.dflash.sizes import Sizes
from lanewise.core.weights.checkpoint import Shape, TensorInfo
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.formats import BF16, F32, NVFP4_MODELOPT, Format
from lanewise.core.weights.loading import role
from lanewise.core.weights.rotary import Rotary
from lanewise.core.weights.synthetic import Blueprint
from lanewise.families.ricursive.config import Config, usual_pattern

RIPPLE_65B = Config(
    Decoder(100_352, 5120, 80, 40_960, heads=80, kv_heads=8, head_size=128, eps=1e-6, max_context=2**21, tied=False),
    Rotary(128, 1e4),
    usual_pattern(80),
    window=1024,
    embedding_scale=5120**0.5,
    clamps=(20.0,) * 80,
    gated=True,
    value_residual=True,
)
DFLASH2_65B = dflash2.Sizes(
    Sizes(width=5120, layers=5, ffn_width=40_960, heads=80, kv_heads=8, head_size=128, taps=5),
    lags=4,
    groups=320,
    rank=256,
    vocab=100_352,
)
_DFLASH2_SETTINGS = {
    "block_size": 16,
    "selector_top_k": 32,
    "attention.causal": False,
    "attention.sliding_window": 4096,
    "attention.sliding_window_pattern": list(usual_pattern(5)),
}


def blueprint(config: Config) -> Blueprint:
    """As in the NVFP4 release, only the feed-forward networks are quantised."""

    def format_of(name: str, shape: Shape) -> Format:
        return F32 if len(shape) == 1 else NVFP4_MODELOPT if role(name) in config.decoder.ffn_shapes() else BF16

    tensors = {name: TensorInfo(format_of(name, shape), shape) for name, shape in config.shapes().items()}
    settings = config.decoder.gguf_settings() | {
        "attention.sliding_window": config.window,
        "attention.sliding_window_pattern": list(config.sliding),
        "rope.freq_base": config.rotary.base,
        "embedding_scale": config.embedding_scale,
        "swiglu_clamp": list(config.clamps),
    }
    return Blueprint("ricursive", settings, tensors, {name: 1.0 for name in tensors if tensors[name].format == F32})


SYNTHETIC = {
    "ripple-65b-nvfp4": partial(blueprint, RIPPLE_65B),
    "ripple-65b-dflash2": partial(DFLASH2_65B.blueprint, _DFLASH2_SETTINGS),
}
