"""The texts of a prompt that may be cut, and the prompt with others in their place."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from lanewise.core.text.chat import Chat
from lanewise.core.text.messages import plain_turns
from lanewise.core.text.prompt import mended
from lanewise.core.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Passage:
    text: str
    kind: Literal["old", "recent", "fixed"]


Rebuild = Callable[[Sequence[str]], str | Chat]  # from a text for each passage


def passages_of(tokenizer: Tokenizer, prompt: str | Chat) -> tuple[list[Passage], Rebuild]:
    return _of_chat(tokenizer, prompt) if isinstance(prompt, Chat) else _of_text(tokenizer, prompt)


def _of_chat(tokenizer: Tokenizer, chat: Chat) -> tuple[list[Passage], Rebuild]:
    """Only contents are passages. What is left of them is quoted and rendered like any other chat."""
    turns = plain_turns(chat.messages, tokenizer.markup.thought)
    spoken = [index for index, turn in enumerate(turns) if turn["role"] != "system"]
    recent = spoken[-2:] + [index for index in spoken if turns[index]["role"] == "user"][-1:]
    passages = [Passage(mended(turns[index]["content"]), "recent" if index in recent else "old") for index in spoken]
    if chat.continued:
        passages[-1] = replace(passages[-1], kind="fixed")

    def rebuild(texts: Sequence[str]) -> Chat:
        changed = {index: turns[index] | {"content": text} for index, text in zip(spoken, texts, strict=True)}
        return replace(chat, messages=[changed.get(index, turn) for index, turn in enumerate(turns)])

    return passages, rebuild


def _of_text(tokenizer: Tokenizer, text: str) -> tuple[list[Passage], Rebuild]:
    """A raw prompt may hold a template's tokens. They stay, each with the role that follows it."""
    tokens = "|".join(map(re.escape, sorted(tokenizer.structural_tokens, reverse=True))) or "(?!)"
    parts = re.split(rf"((?:(?:{tokens})(?:\w{{,16}}\n+)?)+)", mended(text))
    recent = [index for index in range(0, len(parts), 2) if parts[index].strip()][-2:]
    passages = [
        Passage(part, "fixed" if index % 2 else "recent" if index in recent else "old")
        for index, part in enumerate(parts)
    ]
    return passages, "".join
