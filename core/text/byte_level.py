"""Byte-level BPE. A GGUF holds the tokens and merges, but only a name for how text is split before merging."""

from collections.abc import Sequence
from dataclasses import dataclass

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # applied in turn; each keeps its matches and the text between them
    nfc: bool = False
    whole_words: bool = False  # a piece that is in the vocabulary skips merging
    adds_bos: bool = False  # where the file does not say


def words(letters: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,)),
    "llama-bpe": PreTokenizer((words(r"\p{L}", r"\p{N}{1,3}"),), whole_words=True, adds_bos=True),
    "qwen2": PreTokenizer((words(r"\p{L}", r"\p{N}"),), nfc=True),
    "qwen35": PreTokenizer((words(r"\p{L}\p{M}", r"\p{N}"),), nfc=True),
    "smollm": PreTokenizer((r"\p{N}", _GPT2)),
}

# Tokens spell a printable byte as itself, and the others, in order, from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = {0x100 + rank: byte for rank, byte in enumerate(_UNPRINTABLE)}


def to_bytes(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN1).encode("latin-1")
    except UnicodeEncodeError:  # an added token that the file lists as an ordinary one
        return token.encode()


def bpe(tokens: Sequence[str], merges: Sequence[str], pre: PreTokenizer) -> tokenizers.Tokenizer:
    ids = {token: index for index, token in enumerate(tokens)}
    pairs = [(left, right) for left, right in (merge.split(" ") for merge in merges)]
    if stray := next((pair for pair in pairs if "".join(pair) not in ids), None):  # tokenizers would panic
        raise ValueError(f"the merge {stray} makes no token")
    backend = tokenizers.Tokenizer(models.BPE(ids, pairs, ignore_merges=pre.whole_words))
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in pre.patterns]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, spell])
    if pre.nfc:
        backend.normalizer = normalizers.NFC()
    return backend
