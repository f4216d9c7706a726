"""The shapes that this family serves: those of Qwen3-0.6B."""

from lanewise.core.contract.registry import Contract
from lanewise.core.contract.shared import Attend, decoder
from lanewise.core.weights.formats import BF16

_ATTENTION = Attend(16, 8, 128, normed=True)

CONTRACT = Contract(served=decoder(vocab=151_936, width=1024, ffn_width=3072, attention=_ATTENTION, formats=[BF16]))
