"""The shapes that this family serves: those of SmolLM3-3B."""

from lanewise.core.contract.registry import Contract
from lanewise.core.contract.shared import Attend, decoder
from lanewise.core.weights.formats import BF16, Q8_0

_ATTENTION = Attend(16, 4, 128)

CONTRACT = Contract(
    served=decoder(vocab=128_256, width=2048, ffn_width=11_008, attention=_ATTENTION, formats=[BF16, Q8_0])
)
