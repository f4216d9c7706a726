"""From what a caller wrote, be it text, token ids or a chat, to the ids that the model reads."""

from dataclasses import dataclass, replace
from typing import Any

from lanewise.core.errors import RequestError, too_long
from lanewise.core.images.processor import Frame
from lanewise.core.text.chat import Chat, Prompt
from lanewise.core.text.markup import Opening, Thought
from lanewise.core.text.prompts.caps import TemplateCaps, caps_of
from lanewise.core.text.prompts.checkpoints import find_checkpoints
from lanewise.core.text.prompts.messages import Turn, plain_tools, plain_turns
from lanewise.core.text.prompts.template import clock
from lanewise.core.text.prompts.thinking import opening_after, steered, template_variables, wants_thinking
from lanewise.core.text.prompts.turns import prompt_text
from lanewise.core.text.quoting import mended
from lanewise.core.text.tokenizer import Tokenizer

_FLOOD = 16  # characters for each token of the context
_SLICE = 1 << 16  # characters


@dataclass(frozen=True)
class EncodedChat:
    """A chat's prompt in tokens, with what its reply needs to know of it."""

    tokens: tuple[int, ...]
    checkpoints: tuple[int, ...]
    opening: Opening  # of the reply
    frames: tuple[Frame, ...]


def encode_prompt(
    tokenizer: Tokenizer | None,
    prompt: Prompt,
    context: int | None = None,
    reach: int = 0,
    special_tokens: bool | None = None,
) -> tuple[int, ...]:
    """The tokens of text, of ids or of a chat.

    Given a context, text that is far beyond both it and `reach` tokens is refused without being read to its end.
    """
    if isinstance(prompt, Chat):
        chat = prompt if special_tokens is None else replace(prompt, special_tokens=special_tokens)
        return encode_chat(required(tokenizer, "messages"), chat, context, reach).tokens
    if not isinstance(prompt, str):
        return tuple(prompt)
    tokenizer, text = required(tokenizer, "prompt"), mended(prompt)
    _refuse_flood(tokenizer, text, context, reach, "prompt")
    return tuple(tokenizer.encode(text, special_tokens))


def _refuse_flood(tokenizer: Tokenizer, text: str, context: int | None, reach: int, field: str) -> None:
    """Refuse text that is far too long, without tokenising all of it.

    Tokenising takes some hundred bytes of memory for each character, so a huge text is first counted in slices.
    """
    if context is None or len(text) < max(_FLOOD * context, _FLOOD * reach, 4 * _SLICE):
        return
    tokens = 0
    for end in range(_SLICE, len(text), _SLICE):
        tokens += tokenizer.count(text[end - _SLICE : end])
        if tokens > 2 * max(context, reach) + _SLICE // 64:  # far more than cutting can have added
            raise too_long(field, f"about {tokens * len(text) // end}", context - 1)


def required(tokenizer: Tokenizer | None, name: str) -> Tokenizer:
    if tokenizer is None:
        raise RequestError(name, f"this model has no tokenizer, so it takes a prompt of token ids, not text in {name}")
    return tokenizer


def encode_chat(tokenizer: Tokenizer, chat: Chat, context: int | None = None, reach: int = 0) -> EncodedChat:
    if not (template := tokenizer.chat_template):
        remedy = "name one with --chat-template-file, or give it a raw prompt"
        raise RequestError("messages", f"this model has no chat template for messages; {remedy}")
    caps, markup, thought = caps_of(template), tokenizer.markup, tokenizer.markup.thought
    turns, thinking = plain_turns(chat, thought), wants_thinking(chat, template)
    if begun := _take_begun_reply(turns, thought) if chat.continued else None:
        thinking = "reasoning_content" in begun  # what is written decides
    variables = template_variables(chat, template, thinking) | _tools(tokenizer, caps, chat)
    defaults = {"bos_token": "", "eos_token": "", **tokenizer.named_tokens, **clock()}

    def write(given: tuple[list[Turn], dict[str, Any], Turn | None]) -> str:
        turns, variables, begun = given
        text = steered(prompt_text(caps, markup, turns, defaults | variables), template, thought, thinking)
        return text + opening_after(text, thought).framing + _written(begun, thought) if begun else text

    def encode(text: str) -> tuple[list[int], tuple[Frame, ...]]:
        ids, frames = (
            chat.images.encode(text, tokenizer.encode_quoted) if chat.images else (tokenizer.encode_quoted(text), [])
        )
        added = len(tokens := tokenizer.with_bos(ids, chat.special_tokens)) - len(ids)
        return tokens, tuple(replace(frame, start=frame.start + added, stop=frame.stop + added) for frame in frames)

    def encode_other(turns: list[Turn]) -> list[int]:
        return encode(tokenizer.quoter(write, (turns, variables, None)))[0]

    text = tokenizer.quoter(write, (turns, variables, begun))
    _refuse_flood(tokenizer, text, context, reach, "messages")
    tokens, frames = encode(text)
    opening = Opening("content" if begun["content"] else "reasoning") if begun else opening_after(text, thought)
    checkpoints = find_checkpoints(tokenizer, turns, bool(variables.get("tools")), tokens, encode_other)
    return EncodedChat(tuple(tokens), checkpoints, opening, frames)


def _tools(tokenizer: Tokenizer, caps: TemplateCaps, chat: Chat) -> dict[str, Any]:
    """The template's variable for the tools.

    Tools that may not be called stay in the prompt, which then has the same prefix as when they may.
    """
    tools = plain_tools(chat)
    if tools and tokenizer.markup.calls and (caps.knows_tools or tokenizer.markup.taught):
        return {"tools": tools}
    if chat.callable_tools:
        raise RequestError("tools", "this model cannot call tools: its chat template has no place for them")
    return {}


def _take_begun_reply(turns: list[Turn], thought: Thought | None) -> Turn | None:
    """Removes the final turn, which is written after the template's own start of a reply. None if it is empty."""
    begun = turns.pop()
    if begun["role"] != "assistant" or "tool_calls" in begun:
        raise RequestError("messages", "only a final assistant message without tool calls can be continued")
    if thought is None:
        begun.pop("reasoning_content", None)
    return begun if begun["content"] or "reasoning_content" in begun else None


def _written(begun: Turn, thought: Thought | None) -> str:
    if thought is None:
        return str(begun["content"])
    if "reasoning_content" not in begun:
        return str(thought.answer + begun["content"])
    return str(begun["reasoning_content"] + (begun["content"] and thought.closer + thought.answer + begun["content"]))


def whole_characters(name: str, text: str) -> None:
    """Refuse half a surrogate pair in text that replies are matched against, since no reply holds one."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(name, f"{name} holds half a surrogate pair, {text[error.start]!a}") from None
