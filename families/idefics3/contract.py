"""The shapes that this family serves: those of SmolVLM-256M."""

from lanewise.core.contract.registry import Contract
from lanewise.core.contract.shared import Attend, Matmul, decoder
from lanewise.core.contract.shared.vision import TOWER_OPERATIONS, tower
from lanewise.core.model.vit import Sizes
from lanewise.core.weights.formats import BF16

_TOWER = Sizes(layers=12, width=768, heads=12, ffn_width=3072, patch=16, merge=4)

CONTRACT = Contract(
    operations=TOWER_OPERATIONS,
    served=[
        *decoder(vocab=49_280, width=576, ffn_width=1536, attention=Attend(9, 3, 64), formats=[BF16]),
        *tower(_TOWER, patches=1024, turned=False, out_width=576),
        Matmul(BF16, 576, 12_288),
    ],
)
