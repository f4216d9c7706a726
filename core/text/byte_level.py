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

_BY_THREES, _BY_ONES = (words(r"\p{L}", r"\p{N}{1,3}"),), (words(r"\p{L}", r"\p{N}"),)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# Converters name a pre-tokenizer after the first model that they saw it in, so most have many names.
_NAMES = {
    PreTokenizer((_GPT2,)): (
        "gpt-2 a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es jina-v1-en jina-v2-code jina-v2-de "
        "jina-v2-es mellum modern-bert phi-2 roberta-bpe trillion"
    ),
    PreTokenizer((_GPT2,), nfc=True): "mpt olmo",
    PreTokenizer(_BY_THREES): "dbrx chatglm-bpe",
    PreTokenizer(_BY_THREES, whole_words=True): "smaug-bpe glm4 glm5",
    PreTokenizer(_BY_THREES, whole_words=True, adds_bos=True): (
        "llama-bpe falcon-h1 falcon3 jina-v5-nano lfm2 llama-v3 llama3 midm-2.0 pixtral"
    ),
    PreTokenizer(_BY_ONES): "stablelm2 grok-2 hunyuan solar-open",
    PreTokenizer(_BY_ONES, nfc=True): "qwen2 deepseek-r1-qwen f2llmv2 kormo megrez",
    PreTokenizer((words(r"\p{L}\p{M}", r"\p{N}"),), nfc=True): "qwen35",
    PreTokenizer((r"\p{N}", _GPT2)): "smollm codeshell command-r exaone mellum2 minerva-7b refact starcoder",
    PreTokenizer((_BY_CASE,), whole_words=True, adds_bos=True): "tekken",
}
PRE_TOKENIZERS = {name: pre for pre, names in _NAMES.items() for name in names.split()}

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
