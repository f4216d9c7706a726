"""Published models' shapes and types, for measuring speed on random weights."""

from dataclasses import replace
from functools import partial

from lanewise.core.weights.checkpoint import Shape, TensorInfo
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.formats import F32, Q4_K, Q5_0, Q6_K, Q8_0, Format
from lanewise.core.weights.loading import EMBEDDING, block_of, role
from lanewise.core.weights.rotary import Rotary
from lanewise.core.weights.routed import ROUTER, Routed
from lanewise.core.weights.stacks import DOWNS
from lanewise.core.weights.synthetic import Blueprint, q4_k_m_format
from lanewise.families.gemma4.config import Config, Layer

_WINDOW, _CAP, _FULL_HEAD = 1024, 30.0, 512
_31B = Decoder(
    vocab=262_144,
    width=5376,
    layers=60,
    ffn_width=21_504,
    heads=32,
    kv_heads=16,
    head_size=256,
    eps=1e-6,
    max_context=262_144,
    tied=True,
)
_26B = replace(_31B, width=2816, layers=30, ffn_width=2112, heads=16, kv_heads=8)


def _format(name: str, shape: Shape, layers: int) -> Format:
    """As llama.cpp's Q4_K_M, which has other types for rows that are not whole blocks of its own."""
    if len(shape) == 1 or role(name) == ROUTER:
        return F32
    favoured = role(name) in ("attn_v.weight", "ffn_down.weight", DOWNS)
    form = Q6_K if name == EMBEDDING else q4_k_m_format(block_of(name) or 0, layers) if favoured else Q4_K
    return {Q4_K: Q5_0, Q6_K: Q8_0}[form] if shape[-1] % form.block else form


def _blueprint(sliding: Decoder, routed: Routed | None = None) -> Blueprint:
    full = replace(sliding, head_size=_FULL_HEAD, kv_heads=sliding.kv_heads // 4)
    layers = [Layer(sliding, True, True) if (n + 1) % 6 else Layer(full, False, False) for n in range(full.layers)]
    ropes = {False: Rotary(full.head_size, 1e6), True: Rotary(sliding.head_size, 1e4)}
    shapes = Config(layers, _WINDOW, ropes, None, 0, 0, routed, True, _CAP).shapes()
    settings = full.gguf_settings() | (routed.gguf_settings() if routed else {})
    settings |= {
        "attention.head_count_kv": [layer.sizes.kv_heads for layer in layers],
        "attention.key_length_swa": sliding.head_size,
        "attention.sliding_window": _WINDOW,
        "rope.freq_base": ropes[False].base,
        "final_logit_softcapping": _CAP,
    }
    tensors = {name: TensorInfo(_format(name, shape, full.layers), shape) for name, shape in shapes.items()}
    ones = {name: 0.25 if "attn_k_norm" in name else 1.0 for name, shape in shapes.items() if len(shape) == 1}
    return Blueprint("gemma4", settings, tensors, ones)


SYNTHETIC = {"gemma4-31b": partial(_blueprint, _31B), "gemma4-26b-a4b": partial(_blueprint, _26B, Routed(128, 8, 704))}
