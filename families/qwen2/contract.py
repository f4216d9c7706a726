"""The shapes that this family serves: those of Qwen2.5-7B."""

from lanewise.core.contract.registry import Contract
from lanewise.core.contract.shared import Attend, decoder
from lanewise.core.weights.formats import Q4_K

CONTRACT = Contract(
    served=decoder(vocab=152_064, width=3584, ffn_width=18_944, attention=Attend(28, 4, 128), formats=[Q4_K])
)
