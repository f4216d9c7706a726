"""SentencePiece's BPE. A GGUF holds a score for each token, from which the merges follow."""

import re
from collections.abc import Collection, Sequence

import tokenizers
from tokenizers import models, normalizers

_SPACE = "▁"
_LONGEST = 256  # characters in a token; finding its merges takes the square of its length
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def to_bytes(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace(_SPACE, " ").encode()


def bpe(
    tokens: Sequence[str], scores: Sequence[float], mergeable: Collection[str], space_prefix: bool
) -> tokenizers.Tokenizer:
    """Any two neighbours that spell a token merge, the best-scored token first."""
    if (longest := max(map(len, mergeable), default=0)) > _LONGEST:
        raise ValueError(f"a token has {longest:,} characters")
    ids = {token: index for index, token in enumerate(tokens)}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(mergeable, key=lambda token: (-scores[ids[token]], ids[token]))
        for cut in reversed(range(1, len(token)))
        if token[:cut] in ids and token[cut:] in ids
    ]
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(_SPACE)] if space_prefix else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    return backend
