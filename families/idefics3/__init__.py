"""SmolVLM and Idefics3, from safetensors: a Llama decoder behind a SigLIP tower. A GGUF of the decoder is a `llama`."""

from lanewise.core.family import Family
from lanewise.core.kernels.ops import Ops
from lanewise.core.model import Model
from lanewise.core.model.plain import Config, PlainLoader
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.text_part import text_settings
from lanewise.families.idefics3.tower import load_tower


def load(checkpoint: Checkpoint, ops: Ops) -> Model:
    text_settings(checkpoint).expect("model_type", "llama", feature="this language model")
    return PlainLoader(Config.read(checkpoint)).load(checkpoint, ops)


FAMILY = Family("idefics3", architectures=(), model_types=("idefics3",), load=load, splits=True, load_tower=load_tower)
