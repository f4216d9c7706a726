"""A published model's shapes and types, for measuring speed on random weights."""

from lanewise.core.model.plain import Config
from lanewise.core.weights.checkpoint import Shape, TensorInfo
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.formats import F32, MXFP4, Q8_0, Format
from lanewise.core.weights.loading import role
from lanewise.core.weights.rotary import Rotary
from lanewise.core.weights.routed import ROUTER, SPREADING, Routed
from lanewise.core.weights.synthetic import Blueprint
from lanewise.families.gpt_oss.kernels import Glu
from lanewise.families.gpt_oss.loader import Loader

DECODER = Decoder(
    vocab=201_088,
    width=2880,
    layers=24,
    ffn_width=2880,
    heads=64,
    kv_heads=8,
    head_size=64,
    eps=1e-5,
    max_context=131_072,
    tied=False,
)
ROUTED = Routed(32, 4, 2880)
_SETTINGS = {
    "attention.sliding_window": 128,
    "rope.freq_base": 150_000.0,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 4096,
}


def _format(name: str, shape: Shape) -> Format:
    """As in ggml-org's MXFP4 file."""
    if len(shape) == 1 or name.endswith(".bias") or role(name) == ROUTER:
        return F32
    return MXFP4 if len(shape) == 3 else Q8_0


def _blueprint() -> Blueprint:
    config = Config(DECODER, Rotary(DECODER.head_size, 1), biased=("attn_q", "attn_k", "attn_v", "attn_output"))
    own = Loader(config, ROUTED, Glu()).shapes()
    shapes = {name.replace("ffn_norm", "post_attention_norm"): shape for name, shape in own.items()}
    tensors = {name: TensorInfo(_format(name, shape), shape) for name, shape in shapes.items()}
    norms = {name: 1.0 for name in shapes if name.endswith("norm.weight")}
    return Blueprint("gpt-oss", DECODER.gguf_settings() | ROUTED.gguf_settings() | _SETTINGS, tensors, norms, SPREADING)


SYNTHETIC = {"gpt-oss-20b": _blueprint}
