"""The plain decoder that most families share: pre-norm blocks of grouped-query attention and a gated network.

A family describes its model in a `Config`. Where that is not enough, it overrides a method of `PlainDecoder` to change
the forward, or of `PlainLoader` to change the weights.
"""

from lanewise.core.model.plain.config import ROPE_DIVISORS, Config
from lanewise.core.model.plain.forward import Block, PlainDecoder
from lanewise.core.model.plain.loader import PlainLoader, normed_attention

__all__ = ["ROPE_DIVISORS", "Block", "Config", "PlainDecoder", "PlainLoader", "normed_attention"]
