"""SentencePiece's tokenizers, whose tokens are text with a sign for each space, or else single bytes."""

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
    return spelling(models.BPE(ids, merges, byte_fallback=True), space_prefix)


def unigram(
    tokens: Sequence[str], scores: Sequence[float], unknown: int, table: bytes, space_prefix: bool, collapse: bool
) -> tokenizers.Tokenizer:
    """Text is cut into the tokens whose scores add up highest. `table` is SentencePiece's compiled normaliser."""
    backend = tokenizers.Tokenizer(models.Unigram(list(zip(tokens, scores, strict=True)), unknown))
    steps: list[normalizers.Normalizer] = [normalizers.Precompiled(table)] if table else []
    if collapse:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +(?= |\z)"), ""))
    backend.normalizer = normalizers.Sequence([*steps, *_spaces(space_prefix)])
    return backend


def spelling(model: models.BPE, space_prefix: bool) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(_spaces(space_prefix))
    return backend


def _spaces(space_prefix: bool) -> list[normalizers.Normalizer]:
    prefix = [normalizers.Prepend(_SPACE)] if space_prefix else []
    return [*prefix, normalizers.Replace(" ", _SPACE)]
