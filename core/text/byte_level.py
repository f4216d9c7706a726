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


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"


def words(letters: str, digits: str) -> str:
    return (
        rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_BY_THREES, _BY_ONES = (words(r"\p{L}", r"\p{N}{1,3}"),), (words(r"\p{L}", r"\p{N}"),)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r"\p{P}$+<=>^~|"
_ASIAN = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+"
# Letters with a case, but for the ranges that DeepSeek's list of them lacks.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}\x{a790}-\x{ab68}"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]"
)


def _by_case(suffix: str, digits: str) -> str:
    """Words that end where a capital follows a small letter."""
    return (
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{suffix}|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{suffix}"
        rf"|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_PUNCTUATION = r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+"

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
    PreTokenizer((_by_case("", r"\p{N}"),), whole_words=True, adds_bos=True): "tekken",
    PreTokenizer((_by_case(f"{_CONTRACTION}?", r"\p{N}{1,3}"),), whole_words=True): "gpt-4o kanana2 llama4 talkie",
    PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")): "deepseek-coder",
    PreTokenizer((r"[\r\n]", rf"\s?{_CASED}+", _PUNCTUATION, r"\s+\z", _ASIAN, r"\p{N}+")): "deepseek-llm",
    PreTokenizer((f"[{_SIGNS}`]+", _GPT2, "[0-9]{3}")): "falcon",
    PreTokenizer((f"[{_SIGNS}]+", _GPT2, r"\p{N}+", "[0-9]{3}")): "default",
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


def merging(tokens: Sequence[str], merges: Sequence[str], **options: bool) -> models.BPE:
    """The model for a GGUF's list of merges."""
    ids = {token: index for index, token in enumerate(tokens)}
    pairs = [(left, right) for left, right in (merge.split(" ") for merge in merges)]
    if stray := next((pair for pair in pairs if "".join(pair) not in ids), None):  # tokenizers would panic
        raise ValueError(f"the merge {stray} makes no token")
    return models.BPE(ids, pairs, **options)


def bpe(tokens: Sequence[str], merges: Sequence[str], pre: PreTokenizer) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(merging(tokens, merges, ignore_merges=pre.whole_words))
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in pre.patterns]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, spell])
    if pre.nfc:
        backend.normalizer = normalizers.NFC()
    return backend
