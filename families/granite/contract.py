"""The shapes that this family serves: those of Granite 3.3 2B, and of the experts of 3.1 1B-A400M."""

from lanewise.core.contract.registry import Contract
from lanewise.core.contract.shared import Attend, Route, decoder, mixture
from lanewise.core.weights.formats import BF16, Q4_K

CONTRACT = Contract(
    served=[
        *decoder(vocab=49_159, width=2048, ffn_width=8192, attention=Attend(32, 8, 64), formats=[BF16, Q4_K]),
        *mixture(Route(32, 8), width=1024, ffn_width=512, formats=[BF16, Q4_K]),
    ]
)
