"""A published model's shapes and types, for measuring speed on random weights."""

from lanewise.core.model.mixture import MixtureLoader
from lanewise.core.model.plain import Config
from lanewise.core.weights.checkpoint import Shape, TensorInfo
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.formats import F32, Q4_K, Q6_K, Format
from lanewise.core.weights.loading import OUTPUT, block_of, role
from lanewise.core.weights.rotary import Rotary
from lanewise.core.weights.routed import ROUTER, SPREADING, Routed
from lanewise.core.weights.stacks import DOWNS
from lanewise.core.weights.synthetic import Blueprint

DECODER = Decoder(
    vocab=151_936,
    width=2048,
    layers=48,
    ffn_width=6144,
    heads=32,
    kv_heads=4,
    head_size=128,
    eps=1e-6,
    max_context=262_144,
    tied=False,
)
ROUTED = Routed(128, 8, 768)


def _format(name: str, shape: Shape) -> Format:
    """As llama.cpp's Q4_K_M: more bits for the head, and for values and downs at both ends and in every third block."""
    if len(shape) == 1 or role(name) == ROUTER:
        return F32
    block, eighth = block_of(name) or 0, DECODER.layers // 8
    favoured = not eighth <= block < 7 * eighth or (block - eighth) % 3 == 2
    return Q6_K if name == OUTPUT or (favoured and role(name) in ("attn_v.weight", DOWNS)) else Q4_K


def _blueprint() -> Blueprint:
    rotary = Rotary(DECODER.head_size, 1e7)
    shapes = MixtureLoader(Config(DECODER, rotary, head_norms=True), ROUTED).shapes()
    tensors = {name: TensorInfo(_format(name, shape), shape) for name, shape in shapes.items()}
    norms = {name: 1.0 for name, shape in shapes.items() if len(shape) == 1}
    settings = DECODER.gguf_settings() | ROUTED.gguf_settings() | {"rope.freq_base": rotary.base}
    return Blueprint("qwen3moe", settings, tensors, norms, SPREADING)


SYNTHETIC = {"qwen3-30b-a3b": _blueprint}
