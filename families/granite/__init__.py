"""IBM's Granite 3, dense or with experts: the plain decoder, with factors on some of its matrices."""

from dataclasses import replace

from lanewise.core.family import Family
from lanewise.core.kernels.ops import Ops
from lanewise.core.model import Model
from lanewise.core.model.mixture import MixtureLoader
from lanewise.core.model.plain import Config, PlainLoader
from lanewise.core.text.markup import Markup, Thought
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import EMBEDDING, OUTPUT
from lanewise.families.granite.experts import routed_of, with_experts

_THOUGHT = Thought("<think>", "</think>", content_tags=("<response>", "</response>"))


def load(checkpoint: Checkpoint, ops: Ops) -> Model:
    mixture = checkpoint.architecture == "granitemoe"
    config = Config.read(checkpoint, permuted=True, scaled=True, routed=mixture)
    config = _scaled(config, checkpoint)
    if not mixture:
        return PlainLoader(config).load(checkpoint, ops)
    return MixtureLoader(with_experts(config, checkpoint), routed_of(checkpoint, config)).load(checkpoint, ops)


def _scaled(config: Config, checkpoint: Checkpoint) -> Config:
    keys = checkpoint.settings
    if checkpoint.dialect == "gguf":
        keys.expect("rope.scaling.finetuned", True, feature="a model without rope")  # which is what this key says here
        embedding, residual, logits = (keys.number_or(f"{of}_scale", 1) for of in ("embedding", "residual", "logit"))
        scores = keys.number_or("attention.scale", 0)
    else:
        names = "embedding_multiplier", "residual_multiplier", "logits_scaling", "attention_multiplier"
        embedding, residual, logits, scores = (keys.number(name, 1) for name in names)
    added = dict.fromkeys(("attn_output.weight", "ffn_down.weight"), residual)
    return replace(config, attention_scale=scores, scales={EMBEDDING: embedding, OUTPUT: 1 / logits, **added})


def markup(template: str) -> Markup:
    """The core reads the form of calls off the template."""
    return Markup(_THOUGHT if _THOUGHT.closer in template else None)


_NAMES = "granite", "granitemoe"
FAMILY = Family("granite", architectures=_NAMES, model_types=_NAMES, load=load, splits=True, markup=markup)
