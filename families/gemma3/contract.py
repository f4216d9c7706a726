"""The shapes that this family serves: those of Gemma 3 27B, and the heads of Gemma 3 12B and Gemma 2 9B."""

from lanewise.core.contract.registry import Contract
from lanewise.core.contract.shared import Attend, AttendVariant, Geglu, decoder
from lanewise.core.contract.shared.residuals import AddNorm, SoftCap
from lanewise.core.weights.formats import Q4_K

_ATTENTION = Attend(32, 16, 128, normed=True)

CONTRACT = Contract(
    served=[
        *decoder(vocab=262_144, width=5376, ffn_width=21_504, attention=_ATTENTION, formats=[Q4_K]),
        Geglu(21_504),
        AddNorm(5376),
        Attend(16, 8, 256, normed=True, window=1024),
        AttendVariant(16, 8, 256, cap=50.0),
        SoftCap(256_000, 30.0),
    ]
)
