"""Tiny random models that can chat: a small byte-level vocabulary, and a template of one's choice."""

import json
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers, trainers

from lanewise.core.text.byte_level import PRE_TOKENIZERS, bpe
from lanewise.core.text.markup import ChooseMarkup
from lanewise.core.text.tokenizer import Tokenizer
from lanewise.core.text.vocabulary import Vocabulary, pieces_of
from tests.support.chat_templates import JSON, PLAIN, TAGGED

CHAT_VOCAB = 544  # the model's; the last few ids are padding
CONTROL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
TEMPLATES = {"qwen35": TAGGED, "qwen3": JSON, "llama": PLAIN}

_CORPUS = """system\nuser\nassistant\n\nYou are a careful assistant. Read the file, then tell me what the weather is.

<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n
{"type": "function", "function": {"name": "read", "description": "Read a text file.", "parameters": {"type": "object",
"properties": {"path": {"type": "string"}, "limit": {"type": "integer"}}, "required": ["path"]}}, "arguments": {}}
[true, false, null] True None additionalProperties boolean array items number enum command content message result
Hello world! Let me think about this question: which tool should I call, and with what? Yes, that would work.    é中文
"""


def chat_model(
    folder: Path, family: str = "qwen35", template: str | None = None, generation: dict | None = None, **config: Any
) -> Path:
    """A safetensors folder. `generation` is its generation_config.json, and `config` goes to the family's maker."""
    import_module(f"tests.families.{family}.models").MODELS.tiny(folder, **{"vocab_size": CHAT_VOCAB} | config)
    chat_backend(CONTROL, MARKERS).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "chat_template.jinja").write_text(template or TEMPLATES[family], "utf-8")
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def chat_tokenizer(
    template: str, markup: ChooseMarkup, control: Sequence[str] = CONTROL, markers: Sequence[str] = MARKERS
) -> Tokenizer:
    """The same tokenizer with no files and no model. The last control token ends a turn."""
    backend = chat_backend(control, markers)
    named = {"bos_token": control[0], "eos_token": control[-1]}
    stop_ids = frozenset({backend.token_to_id(control[-1])})
    return Tokenizer(Vocabulary(backend, pieces_of(backend), None, stop_ids, named, template, {}), markup)


def chat_backend(control: Sequence[str], markers: Sequence[str]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(_trained())
    backend.add_special_tokens(list(control))
    backend.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    return backend


@cache
def _trained() -> str:
    backend = bpe([], [], PRE_TOKENIZERS["qwen35"])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=CHAT_VOCAB - 24, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([_CORPUS], trainer)
    return backend.to_str()
