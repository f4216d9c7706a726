"""The published models' shapes and types, for measuring speed on random weights."""

from lanewise.core.drafters.dflash.sizes import Sizes
from lanewise.core.weights.checkpoint import Shape, TensorInfo
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.formats import BF16, F32, Q4_K, Q6_K, Format
from lanewise.core.weights.loading import OUTPUT, block_of, role
from lanewise.core.weights.routed import ROUTER, SPREADING, Routed
from lanewise.core.weights.stacks import DOWNS
from lanewise.core.weights.synthetic import Blueprint, q4_k_m_format
from lanewise.families.laguna.config import Config, Layer
from lanewise.families.laguna.dialects import BIAS
from lanewise.families.laguna.drafter.dialects import AUX_NORMS, aux_norm, shapes_of
from lanewise.families.laguna.drafter.loader import defaults_for

_SENSITIVE = ("attn_v.weight", "ffn_down.weight", "ffn_down_shexp.weight", DOWNS)
_ROPES = {  # XS-2.1's
    "rope.dimension_count": 64,
    "rope.freq_base": 5e5,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 8192,
    "rope.scaling.yarn_beta_fast": 64.0,
    "rope.dimension_count_swa": 128,
    "rope.freq_base_swa": 1e4,
}

DFLASH_XS = Sizes(width=2048, layers=5, ffn_width=8192, heads=64, kv_heads=8, head_size=128, taps=5)


def xs_blueprint(depth: int = 40) -> Blueprint:
    """A Q4_K_M file."""
    decoder = Decoder(100_352, 2048, depth, 512, 48, 8, head_size=128, eps=1e-6, max_context=262_144, tied=False)
    layers = tuple(Layer(64 if index % 4 else 48, slides=index % 4 > 0, sparse=index > 0) for index in range(depth))
    config = Config(
        decoder,
        layers,
        ropes={},  # no shape follows from them
        window=512,
        gates_elements=False,
        dense_width=8192,
        routed=Routed(256, 8, 512),
        routed_scale=2.5,
    )

    def format_of(name: str, shape: Shape) -> Format:
        if len(shape) == 1 or role(name) == ROUTER:
            return F32
        if (block := block_of(name)) is not None and role(name) in _SENSITIVE:
            return q4_k_m_format(block, depth)
        return Q6_K if name == OUTPUT else Q4_K

    shapes = config.shapes()
    tensors = {name: TensorInfo(format_of(name, shape), shape) for name, shape in shapes.items()}
    constants = {name: 0.0 if role(name) == BIAS else 1.0 for name, shape in shapes.items() if len(shape) == 1}
    return Blueprint("laguna", _settings(config), tensors, constants, SPREADING)


def dflash_blueprint() -> Blueprint:
    """A BF16 file as poolside writes it. What it does not say is the default."""
    sizes, taps = DFLASH_XS, defaults_for(40).taps
    tensors = {name: TensorInfo(BF16 if len(shape) > 1 else F32, shape) for name, shape in shapes_of(sizes).items()}
    for tap in range(sizes.taps):
        del tensors[aux_norm(tap)]
    tensors[AUX_NORMS] = TensorInfo(F32, (sizes.taps, sizes.width))
    settings = {"decoder_arch": "laguna", "block_size": 16, "target_layers": [tap + 1 for tap in taps]}
    return Blueprint("dflash", settings, tensors, {name: 1.0 for name, info in tensors.items() if info.format == F32})


def _settings(config: Config) -> dict[str, object]:
    return {
        **config.decoder.gguf_settings(mixture=True),
        **config.routed.gguf_settings(),
        **_ROPES,
        "attention.head_count": [layer.heads for layer in config.layers],
        "attention.sliding_window": config.window,
        "feed_forward_length": config.dense_width,
        "expert_weights_scale": config.routed_scale,
        "leading_dense_block_count": sum(not layer.sparse for layer in config.layers),
    }


SYNTHETIC = {"laguna-xs": xs_blueprint, "laguna-xs-dflash": dflash_blueprint}
