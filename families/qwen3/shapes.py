"""A published model's shapes and types, for measuring speed on random weights."""

from functools import partial

from lanewise.core.model.plain import Config, PlainLoader
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.formats import BF16, F32
from lanewise.core.weights.rotary import Rotary
from lanewise.core.weights.synthetic import Blueprint

QWEN3_0_6B = Decoder(
    vocab=151_936,
    width=1024,
    layers=28,
    ffn_width=3072,
    heads=16,
    kv_heads=8,
    head_size=128,
    eps=1e-6,
    max_context=40_960,
    tied=True,
)


def blueprint(decoder: Decoder) -> Blueprint:
    """A BF16 file. Every vector is a norm, of ones."""
    rotary = Rotary(decoder.head_size, 1e6)
    shapes = PlainLoader(Config(decoder, rotary, head_norms=True)).shapes()
    norms = {name: 1.0 for name, shape in shapes.items() if len(shape) == 1}
    tensors = {name: TensorInfo(F32 if name in norms else BF16, shape) for name, shape in shapes.items()}
    return Blueprint("qwen3", decoder.gguf_settings() | {"rope.freq_base": rotary.base}, tensors, norms)


SYNTHETIC = {"qwen3-0.6b": partial(blueprint, QWEN3_0_6B)}
