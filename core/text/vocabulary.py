"""Reads a tokenizer out of a GGUF's metadata or a folder's JSON files."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers
from tokenizers import AddedToken

from lanewise.core.errors import ModelError
from lanewise.core.text.byte_level import PRE_TOKENIZERS, byte_level_bpe, to_bytes

if TYPE_CHECKING:
    from lanewise.core.weights.checkpoint import Checkpoint

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # GGUF's token types
_GGUF_NAMES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    backend: tokenizers.Tokenizer
    pieces: list[bytes]
    bos: int | None  # only if prompts must begin with it
    stop_ids: frozenset[int]
    named_tokens: Mapping[str, str]  # bos_token, eos_token and so on, as templates know them
    chat_template: str | None


def read_vocabulary(checkpoint: Checkpoint) -> Vocabulary | None:
    try:
        if checkpoint.dialect == "gguf":
            return _from_gguf(checkpoint.name, checkpoint.metadata)
        if checkpoint.folder and (checkpoint.folder / "tokenizer.json").exists():
            return _from_folder(checkpoint.folder, checkpoint.metadata)
    except ModelError:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise ModelError(f"{checkpoint.name} has a damaged tokenizer: {error!r:.200}") from error
    return None


def _from_gguf(name: str, metadata: Mapping[str, Any]) -> Vocabulary | None:
    def setting(key: str, default: Any = None) -> Any:
        return metadata.get(f"tokenizer.ggml.{key}", default)

    kind, pre, tokens = setting("model"), setting("pre"), list(setting("tokens", ()))
    if kind in (None, "none", "no_vocab") or not tokens:
        return None
    if kind != "gpt2":
        raise ModelError(
            f"{name} has a tokenizer of kind {kind!r}; in a GGUF only 'gpt2' (byte-level BPE) is supported"
        )
    if pre not in PRE_TOKENIZERS:
        found = "no pre-tokenizer (tokenizer.ggml.pre)" if pre is None else f"the unknown pre-tokenizer {pre!r}"
        raise ModelError(f"{name} has {found}; supported are {', '.join(PRE_TOKENIZERS)}")

    typed = list(zip(tokens, setting("token_type", [_NORMAL] * len(tokens)), strict=True))
    backend = byte_level_bpe(tokens, setting("merges", ()), PRE_TOKENIZERS[pre])
    backend.add_tokens(
        [
            AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
            for token, kind in typed
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    ids = {
        role: int(index)
        for role in ("eot", "eom", *_GGUF_NAMES.values())
        if 0 <= (index := setting(f"{role}_token_id", -1)) < len(tokens)
    }
    return Vocabulary(
        backend,
        pieces=[to_bytes(t) if kind == _NORMAL else t.encode() if kind == _USER_DEFINED else b"" for t, kind in typed],
        bos=ids.get("bos") if setting("add_bos_token", PRE_TOKENIZERS[pre].adds_bos) else None,
        stop_ids=frozenset(ids[role] for role in ("eos", "eot", "eom") if role in ids),
        named_tokens={known_as: tokens[ids[role]] for known_as, role in _GGUF_NAMES.items() if role in ids},
        chat_template=metadata.get("tokenizer.chat_template"),
    )


def _from_folder(folder: Path, config: Mapping[str, Any]) -> Vocabulary:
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
    for source in (config, config.get("text_config") or {}, _read_json(folder / "generation_config.json")):
        eos = source.get("eos_token_id")
        stop_ids += eos if isinstance(eos, list) else [eos]
    probe = backend.encode("a")
    return Vocabulary(
        backend,
        pieces=_pieces(backend),
        bos=probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None,
        stop_ids=frozenset(index for index in stop_ids if index is not None),
        named_tokens=named,
        chat_template=_folder_template(folder, settings.get("chat_template")),
    )


def _pieces(backend: tokenizers.Tokenizer) -> list[bytes]:
    byte_level = backend.decoder is not None and backend.decoder.decode(["aĠb"]) == "a b"
    convert = to_bytes if byte_level else _sentencepiece_bytes
    known = {index: convert(token) for token, index in backend.get_vocab(with_added_tokens=False).items()}
    for index, added in backend.get_added_tokens_decoder().items():
        known[index] = b"" if added.special else added.content.encode()
    return [known.get(index, b"") for index in range(max(known) + 1)]


def _sentencepiece_bytes(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()


def _folder_template(folder: Path, configured: str | list[dict[str, str]] | None) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8-sig")
    if isinstance(configured, list):
        return next((entry["template"] for entry in configured if entry["name"] == "default"), None)
    return configured or _read_json(folder / "chat_template.json").get("chat_template")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
