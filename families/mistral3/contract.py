"""The shapes that this family serves: those of Devstral Small 2, which Mistral Small 3 shares."""

from lanewise.core.contract.registry import Contract
from lanewise.core.contract.shared import AttendVariant, decoder
from lanewise.core.weights.formats import Q4_K

_ATTENTION = AttendVariant(32, 8, 128, sharpened=True)

CONTRACT = Contract(served=decoder(vocab=131_072, width=5120, ffn_width=32_768, attention=_ATTENTION, formats=[Q4_K]))
