"""The shapes that this family serves: those of Qwen3-30B-A3B."""

from lanewise.core.contract.registry import Contract
from lanewise.core.contract.shared import Attend, Route, decoder, mixture
from lanewise.core.weights.formats import Q4_K, Q6_K

_ATTENTION, _FORMATS = Attend(32, 4, 128, normed=True), [Q4_K, Q6_K]

CONTRACT = Contract(
    served=[
        *decoder(vocab=151_936, width=2048, ffn_width=768, attention=_ATTENTION, formats=_FORMATS),
        *mixture(Route(128, 8), width=2048, ffn_width=768, formats=_FORMATS),
    ]
)
