"""The texts of a prompt that may be cut, and the prompt with others in their place."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from lanewise.core.text.chat import Chat
from lanewise.core.text.prompts.messages import plain_turns
from lanewise.core.text.quoting import mended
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
    turns = plain_turns(chat, tokenizer.markup.thought)
    spoken = [index for index, turn in enumerate(turns) if turn["role"] != "system"]
    recent = spoken[-2:] + [index for index in spoken if turns[index]["role"] == "user"][-1:]
    passages = [Passage(mended(turns[index]["content"]), "recent" if index in recent else "old") for index in spoken]
    if chat.continued:
        passages[-1] = replace(passages[-1], kind="fixed")

    def rebuild(texts: Sequence[str]) -> Chat:
        messages = list(chat.messages)
        for index, passage, text in zip(spoken, passages, texts, strict=True):
            if text != passage.text:
                messages[index] = turns[index] | {"content": text}
        return replace(chat, messages=messages)

    return passages, rebuild


def _of_text(tokenizer: Tokenizer, text: str) -> tuple[list[Passage], Rebuild]:
    """A raw prompt may hold a template's tokens. They stay, with any role after them, and so does the system's text."""
    tokens = "|".join(map(re.escape, sorted(tokenizer.structural_tokens, reverse=True))) or "(?!)"
    markup = rf"(?:(?:{tokens})(?:[a-z]{{,16}}(?:\n+|(?={tokens})))?)+"
    parts = ["", *re.split(f"({markup})", mended(text))]  # markup and text by turns
    spoken = [index for index in range(1, len(parts), 2) if parts[index].strip() and "system" not in parts[index - 1]]

    def rebuild(texts: Sequence[str]) -> str:
        changed = dict(zip(spoken, texts, strict=True))
        return "".join(changed.get(index, part) for index, part in enumerate(parts))

    return [Passage(parts[index], "recent" if index in spoken[-2:] else "old") for index in spoken], rebuild
