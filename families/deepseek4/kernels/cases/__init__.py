"""The cases that this family's own kernels are judged by."""

from lanewise.families.deepseek4.kernels.cases.attention import Attend, Select
from lanewise.families.deepseek4.kernels.cases.heads import Compress, Turn
from lanewise.families.deepseek4.kernels.cases.rowwise import Gather, Spread

__all__ = ["Attend", "Compress", "Gather", "Select", "Spread", "Turn"]
