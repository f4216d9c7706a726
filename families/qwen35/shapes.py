"""The published models' shapes and types, for measuring speed on random weights."""

from functools import partial

from lanewise.core.drafters import dflash2
from lanewise.core.drafters.dflash.sizes import Sizes
from lanewise.core.model import vit
from lanewise.core.weights.checkpoint import Shape, TensorInfo
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.formats import BF16, F32, Q4_K, Q6_K, Format
from lanewise.core.weights.loading import OUTPUT, block_of, role
from lanewise.core.weights.rotary import Rotary
from lanewise.core.weights.routed import ROUTER, SPREADING, Routed
from lanewise.core.weights.stacks import DOWNS
from lanewise.core.weights.synthetic import Blueprint, q4_k_m_format
from lanewise.families.qwen35 import tower
from lanewise.families.qwen35.config import SHARED_GATE, Config

_SENSITIVE = ("attn_qkv.weight", "attn_v.weight", "ffn_down.weight", "ffn_down_shexp.weight", DOWNS)
_UNQUANTISED = ("ssm_conv1d.weight", ROUTER, SHARED_GATE)
_CONSTANTS = {"ssm_a": -0.1, "ssm_dt.bias": 0.0}  # every other vector is a norm, of ones


def blueprint(
    *,
    layers: int,
    width: int,
    ffn_width: int,
    heads: int,
    kv_heads: int,
    value_heads: int,
    tied: bool,
    quantised: bool,
    routed: Routed | None = None,
    mtp: bool = False,
) -> Blueprint:
    """A Q4_K_M file if quantised, and otherwise a BF16 one."""
    decoder = Decoder(
        248_320, width, layers, ffn_width, heads, kv_heads, head_size=256, eps=1e-6, max_context=262_144, tied=tied
    )
    recurrent = tuple(index % 4 != 3 for index in range(layers))
    config = Config(
        decoder,
        Rotary(64, 1e7),
        recurrent,
        key_heads=16,
        value_heads=value_heads,
        state_size=128,
        taps=4,
        routed=routed,
    )

    def format_of(name: str, shape: Shape) -> Format:
        if len(shape) == 1 or role(name) in _UNQUANTISED:
            return F32
        if not quantised:
            return BF16
        if (block := block_of(name)) is not None and role(name) in _SENSITIVE:
            return q4_k_m_format(block, layers)
        return Q6_K if name == OUTPUT else Q4_K

    shapes = config.shapes() | (config.mtp_shapes() if mtp else {})
    tensors = {name: TensorInfo(format_of(name, shape), shape) for name, shape in shapes.items()}
    constants = {name: _CONSTANTS.get(role(name), 1.0) for name, shape in shapes.items() if len(shape) == 1}
    settings = _settings(config, mtp_blocks=int(mtp))
    if routed:
        return Blueprint("qwen35moe", settings, tensors, constants, SPREADING)
    return Blueprint("qwen35", settings, tensors, constants)


def dflash_blueprint(sizes: Sizes, taps: tuple[int, ...]) -> Blueprint:
    """A BF16 file as llama.cpp writes it, with full attention. It has no tokenizer, so no mask token of its own."""
    tensors = {name: TensorInfo(BF16 if len(shape) > 1 else F32, shape) for name, shape in sizes.shapes().items()}
    settings = {
        "block_count": sizes.layers,
        "block_size": 16,
        "target_layers": [tap + 1 for tap in taps],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
    }
    return Blueprint("dflash", settings, tensors, {name: 1.0 for name, info in tensors.items() if info.format == F32})


def mmproj_blueprint(sizes: vit.Sizes, out_width: int) -> Blueprint:
    """A BF16 file as llama.cpp writes it."""
    side = 48
    shapes = tower.shapes(sizes, side, out_width)
    tensors = {name: TensorInfo(BF16 if len(shape) == 2 else F32, shape) for name, shape in shapes.items()}
    settings = {
        "projector_type": tower.PROJECTOR,
        "vision.block_count": sizes.layers,
        "vision.embedding_length": sizes.width,
        "vision.attention.head_count": sizes.heads,
        "vision.feed_forward_length": sizes.ffn_width,
        "vision.patch_size": sizes.patch,
        "vision.image_size": side * sizes.patch,
        "vision.projection_dim": out_width,
    }
    norms = {name: 1.0 for name, shape in shapes.items() if len(shape) == 1 and name.endswith(".weight")}
    return Blueprint("clip", settings, tensors, norms)


def _settings(config: Config, mtp_blocks: int) -> dict[str, object]:
    routed = config.routed.gguf_settings() if config.routed else {}
    return {
        **config.decoder.gguf_settings(mixture=bool(routed)),
        **routed,
        "block_count": config.decoder.layers + mtp_blocks,
        "nextn_predict_layers": mtp_blocks,
        "attention.recurrent_layers": [*config.recurrent, *[False] * mtp_blocks],
        "rope.dimension_count": config.rotary.width,
        "rope.freq_base": config.rotary.base,
        "ssm.conv_kernel": config.taps,
        "ssm.group_count": config.key_heads,
        "ssm.state_size": config.state_size,
        "ssm.time_step_rank": config.value_heads,
    }


_27B = partial(
    blueprint, layers=64, width=5120, ffn_width=17408, heads=24, kv_heads=4, value_heads=48, tied=False, quantised=True
)
DFLASH_27B = Sizes(width=5120, layers=5, ffn_width=17408, heads=32, kv_heads=8, head_size=128, taps=5)

_35B = partial(
    _27B, layers=40, width=2048, ffn_width=512, heads=16, kv_heads=2, value_heads=32, routed=Routed(256, 8, 512)
)
DFLASH_35B = Sizes(width=2048, layers=8, ffn_width=6144, heads=32, kv_heads=4, head_size=128, taps=5)
DFLASH2_27B = dflash2.Sizes(DFLASH_27B, lags=2, groups=320, rank=256, vocab=248_320)
_DFLASH2_SETTINGS = {
    "block_size": 8,
    "selector_top_k": 16,
    "target_layers": [6, 20, 34, 48, 62],
    "attention.causal": False,
    "attention.sliding_window": 2048,
    "attention.sliding_window_pattern": [True] * 5,
}
TOWER_27B = vit.Sizes(layers=27, width=1152, heads=16, ffn_width=4304, patch=16, merge=2)  # and the 35B-A3B's
TOWER_08B = vit.Sizes(layers=12, width=768, heads=12, ffn_width=3072, patch=16, merge=2)

SYNTHETIC = {
    "qwen35-27b": _27B,
    "qwen35-27b-mtp": partial(_27B, mtp=True),
    "qwen35-27b-dflash": partial(dflash_blueprint, DFLASH_27B, taps=(1, 16, 31, 46, 61)),
    "qwen35-35b-a3b": _35B,
    "qwen35-35b-a3b-mtp": partial(_35B, mtp=True),
    "qwen35-35b-a3b-dflash": partial(dflash_blueprint, DFLASH_35B, taps=(1, 10, 19, 28, 37)),
    "qwen35-27b-dflash2": partial(DFLASH2_27B.blueprint, _DFLASH2_SETTINGS),
    "qwen35-27b-mmproj": partial(mmproj_blueprint, TOWER_27B, 5120),
    "qwen35-35b-a3b-mmproj": partial(mmproj_blueprint, TOWER_27B, 2048),
    "qwen35-0.8b-mmproj": partial(mmproj_blueprint, TOWER_08B, 1024),
    "qwen35-0.8b": partial(
        blueprint,
        layers=24,
        width=1024,
        ffn_width=3584,
        heads=8,
        kv_heads=2,
        value_heads=16,
        tied=True,
        quantised=False,
    ),
}
