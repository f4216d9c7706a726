"""Reads a tokenizer, and the sampling defaults beside it, out of a GGUF's metadata or a folder's JSON files."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers
from tokenizers import AddedToken

from lanewise.core.errors import ModelError
from lanewise.core.text import byte_level, sentencepiece

if TYPE_CHECKING:
    from lanewise.core.weights.checkpoint import Checkpoint

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6  # GGUF's token types
_STOP_AND_LINE = ".\u010a"  # a token that the default pre-tokenizer would always cut in two
_MAX_TOKENS = 1 << 22
_NO_TEMPLATE = re.compile(r"(?>\s|\{#.*?#\}|\{%[-+]?\s*include\b.*?%\})*", re.DOTALL)
_GGUF_NAMES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
_SAMPLING = {  # the name in generation_config.json, which is the control's, and after a GGUF's general.sampling
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


@dataclass(frozen=True)
class Vocabulary:
    backend: tokenizers.Tokenizer
    pieces: list[bytes]
    bos: int | None  # only if prompts must begin with it
    stop_ids: frozenset[int]
    named_tokens: Mapping[str, str]  # bos_token, eos_token and so on, as templates know them
    chat_template: str | None
    sampling_defaults: Mapping[str, Any]  # by the names of the controls, and not yet checked
    suppressed_ids: frozenset[int] = frozenset()  # that the model's files forbid in a reply

    def __post_init__(self) -> None:
        if not isinstance(self.chat_template, str | None):
            raise ValueError("the chat template is not a string")
        if not all(isinstance(index, int) for index in self.stop_ids):
            raise ValueError("an eos_token_id is not a whole number")
        if not all(isinstance(index, int) for index in self.suppressed_ids):
            raise ValueError("one of suppress_tokens is not a whole number")


@dataclass(frozen=True)
class Conventions:
    """What all of a family's tokenizers have in common, and its files may fail to say."""

    pre_tokenizer: byte_level.PreTokenizer | None = None  # whichever a GGUF names
    chat_template: str | None = None  # for files that have none, or that only include one from elsewhere

    def template_for(self, found: str | None) -> str | None:
        return self.chat_template if self.chat_template and _NO_TEMPLATE.fullmatch(found or "") else found


NO_CONVENTIONS = Conventions()


def read_vocabulary(checkpoint: Checkpoint, conventions: Conventions) -> Vocabulary | None:
    try:
        if checkpoint.dialect == "gguf":
            return _from_gguf(checkpoint.name, checkpoint.metadata, conventions)
        if checkpoint.folder and (checkpoint.folder / "tokenizer.json").exists():
            return _from_folder(checkpoint.folder, checkpoint.metadata, conventions)
    except (ModelError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the tokenizers library raises nothing narrower: its panics are no `Exception`
        raise ModelError(f"{checkpoint.name} has a damaged tokenizer: {error!r:.200}") from error
    return None


def _from_gguf(name: str, metadata: Mapping[str, Any], conventions: Conventions) -> Vocabulary | None:
    def setting(key: str, default: Any = None) -> Any:
        return metadata.get(f"tokenizer.ggml.{key}", default)

    spell_added: Callable[[str], bytes]
    tokens = setting("tokens", ())
    typed = list(zip(tokens, setting("token_type", [_NORMAL] * len(tokens)), strict=True))
    match setting("model") if tokens else None:
        case None | "none" | "no_vocab":
            return None
        case "gpt2":
            pre = conventions.pre_tokenizer or _pre_tokenizer(name, setting("pre"), tokens)
            backend = byte_level.bpe(tokens, setting("merges", ()), pre)
            to_bytes, spell_added, adds_bos = byte_level.to_bytes, str.encode, pre.adds_bos
        case "llama":
            mergeable = [token for token, kind in typed if kind == _NORMAL]
            backend = sentencepiece.bpe(tokens, setting("scores"), mergeable, setting("add_space_prefix", True))
            to_bytes, spell_added, adds_bos = sentencepiece.to_bytes, sentencepiece.to_bytes, True
        case "gemma4":
            model = byte_level.merging(tokens, setting("merges", ()), byte_fallback=True)
            backend = sentencepiece.spelling(model, setting("add_space_prefix", False))
            to_bytes, spell_added, adds_bos = sentencepiece.to_bytes, sentencepiece.to_bytes, True
        case "t5":
            spaces = setting("add_space_prefix", False), setting("remove_extra_whitespaces", False)
            table = bytes(byte & 0xFF for byte in setting("precompiled_charsmap", ()))
            backend = sentencepiece.unigram(tokens, setting("scores"), setting("unknown_token_id", 2), table, *spaces)
            to_bytes, spell_added, adds_bos = sentencepiece.to_bytes, sentencepiece.to_bytes, False
        case other:
            known = "gpt2, llama, gemma4 and t5"
            raise ModelError(f"{name} has the unknown kind of tokenizer {other!r}; supported are {known}")

    added = [(token, kind) for token, kind in typed if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)]
    backend.add_tokens([AddedToken(token, special=kind != _USER_DEFINED, normalized=False) for token, kind in added])
    spellers: dict[int, Callable[[str], bytes]] = {_NORMAL: to_bytes, _BYTE: to_bytes, _USER_DEFINED: spell_added}
    ids = {
        role: index
        for role in ("eot", "eom", *_GGUF_NAMES.values())
        if 0 <= (index := setting(f"{role}_token_id", -1)) < len(tokens)
    }
    listed = {index for index in setting("eos_token_ids", ()) if 0 <= index < len(tokens)}  # Ollama's
    return Vocabulary(
        backend,
        pieces=[spellers[kind](token) if kind in spellers else b"" for token, kind in typed],
        bos=ids.get("bos") if setting("add_bos_token", adds_bos) else None,
        stop_ids=frozenset(ids[role] for role in ("eos", "eot", "eom") if role in ids) | listed,
        named_tokens={known_as: tokens[ids[role]] for known_as, role in _GGUF_NAMES.items() if role in ids},
        chat_template=conventions.template_for(
            _either(metadata.get("tokenizer.chat_template"), metadata.get("tokenizer.chat_template.tool_use"))
        ),
        sampling_defaults={
            control: metadata[key]
            for control, own in _SAMPLING.items()
            if (key := f"general.sampling.{own}") in metadata
        },
        suppressed_ids=frozenset(setting("suppress_tokens", ())),
    )


def _pre_tokenizer(model: str, name: str | None, tokens: Sequence[str]) -> byte_level.PreTokenizer:
    """Old files name none. They get llama.cpp's default, unless their tokens show that they were made with another."""
    if name is None and _STOP_AND_LINE not in tokens:
        name = "default"
    if name not in byte_level.PRE_TOKENIZERS:
        found = "no pre-tokenizer (tokenizer.ggml.pre)" if name is None else f"the unknown pre-tokenizer {name!r}"
        raise ModelError(f"{model} has {found}; supported are {', '.join(byte_level.PRE_TOKENIZERS)}")
    return byte_level.PRE_TOKENIZERS[name]


def _from_folder(folder: Path, config: Mapping[str, Any], conventions: Conventions) -> Vocabulary:
    backend = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
    backend.no_padding()
    backend.no_truncation()
    settings = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    named = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    stop_ids = [backend.token_to_id(named.get("eos_token", ""))]
    generation = _read_json(folder / "generation_config.json")
    for source in (config, config.get("text_config") or {}, generation):
        eos = source.get("eos_token_id")
        stop_ids += eos if isinstance(eos, list) else [eos]
    probe = backend.encode("a")
    asked = backend.token_to_id(named.get("bos_token", "")) if settings.get("add_bos_token") is True else None
    return Vocabulary(
        backend,
        pieces=pieces_of(backend),
        bos=probe.ids[0] if probe.special_tokens_mask[:1] == [1] else asked,
        stop_ids=frozenset(index for index in stop_ids if index is not None),
        named_tokens=named,
        chat_template=conventions.template_for(_folder_template(folder, settings.get("chat_template"))),
        sampling_defaults=_folder_sampling(generation),
        suppressed_ids=frozenset(generation.get("suppress_tokens") or ()),
    )


def _folder_sampling(generation: Mapping[str, Any]) -> dict[str, Any]:
    given = {control: generation[control] for control in _SAMPLING if generation.get(control) is not None}
    return given | {"temperature": 0.0} if generation.get("do_sample") is False else given


def pieces_of(backend: tokenizers.Tokenizer) -> list[bytes]:
    is_byte_level = backend.decoder is not None and backend.decoder.decode(["aĠb"]) == "a b"
    to_bytes = byte_level.to_bytes if is_byte_level else sentencepiece.to_bytes
    spell_added = str.encode if is_byte_level else sentencepiece.to_bytes
    known = {index: to_bytes(token) for token, index in backend.get_vocab(with_added_tokens=False).items()}
    for index, added in backend.get_added_tokens_decoder().items():
        known[index] = b"" if added.special else spell_added(added.content)
    if max(known) >= _MAX_TOKENS:
        raise ValueError(f"a token has the id {max(known):,}")
    return [known.get(index, b"") for index in range(max(known) + 1)]


def _folder_template(folder: Path, configured: str | list[dict[str, str]] | None) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        for_tools = folder / "additional_chat_templates" / "tool_use.jinja"
        return _either(path.read_text("utf-8-sig"), for_tools.read_text("utf-8-sig") if for_tools.exists() else None)
    if isinstance(configured, list):
        named = {entry["name"]: entry["template"] for entry in configured}
        return _either(named.get("default"), named.get("tool_use"))
    return configured or _read_json(folder / "chat_template.json").get("chat_template")


def _either(usual: str | None, for_tools: str | None) -> str | None:
    """One template out of two, for a model that has another for chats with tools."""
    if not usual or not for_tools:
        return usual or for_tools
    usual, for_tools = usual.removesuffix("\n"), for_tools.removesuffix("\n")  # as Jinja does at a template's end
    return "{% if tools %}\n" + for_tools + "{%+ else %}\n" + usual + "{%+ endif %}"


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
