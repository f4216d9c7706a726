"""The shapes that this family serves: those of SmolLM2-360M and of Mistral 7B, which Llama 3 8B shares."""

from lanewise.core.contract.registry import Contract
from lanewise.core.contract.shared import Attend, decoder
from lanewise.core.weights.formats import BF16, Q4_K, Q8_0

CONTRACT = Contract(
    served=[
        *decoder(vocab=49_152, width=960, ffn_width=2560, attention=Attend(15, 5, 64), formats=[BF16, Q8_0]),
        *decoder(vocab=32_000, width=4096, ffn_width=14_336, attention=Attend(32, 8, 128), formats=[Q4_K]),
        Attend(32, 8, 128, window=4096),
    ]
)
