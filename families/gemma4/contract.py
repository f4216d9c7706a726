"""The shapes that this family serves: those of Gemma 4 31B, the experts of 26B-A4B, and the shared keys of E4B."""

from lanewise.core.contract.registry import Contract
from lanewise.core.contract.shared import AttendVariant, Geglu, Route, decoder, mixture
from lanewise.core.contract.shared.residuals import AddNorm, SoftCap
from lanewise.core.weights.formats import Q4_K, Q8_0

_FULL = AttendVariant(32, 4, 512, normed=True, normed_values=True)

CONTRACT = Contract(
    served=[
        *decoder(vocab=262_144, width=5376, ffn_width=21_504, attention=_FULL, formats=[Q4_K]),
        AttendVariant(32, 16, 256, normed=True, window=1024, normed_values=True),
        Geglu(21_504),
        AddNorm(5376),
        SoftCap(262_144, 30.0),
        *mixture(Route(128, 8, gained=True), width=2816, ffn_width=704, formats=[Q8_0]),
        AttendVariant(8, 2, 512, normed=True, normed_values=True, again=True),
    ]
)
