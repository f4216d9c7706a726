"""From what a caller wrote, be it text, token ids or a chat, to the ids that the model reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from lanewise.core.errors import RequestError, too_long
from lanewise.core.text.chat import Chat, Prompt
from lanewise.core.text.habits import habits_of
from lanewise.core.text.marks import find_marks
from lanewise.core.text.markup import Opening, Thought
from lanewise.core.text.messages import Turn, plain_tools, plain_turns
from lanewise.core.text.thinking import opening_after, steered, template_variables, wants_thinking
from lanewise.core.text.tokenizer import Quoter, Tokenizer
from lanewise.core.text.turns import fitted, in_call_order, with_asides_placed

_FLOOD = 16  # characters for each token of the context
_SLICE = 1 << 16  # characters


@dataclass(frozen=True)
class EncodedChat:
    tokens: tuple[int, ...]
    marks: tuple[int, ...]
    opening: Opening  # of the reply


def encode_prompt(
    tokenizer: Tokenizer | None,
    prompt: Prompt,
    context: int | None = None,
    reach: int = 0,
    special_tokens: bool | None = None,
) -> tuple[int, ...]:
    """Given a context, text that is far beyond both it and `reach` tokens is refused without being read to its end."""
    if isinstance(prompt, Chat):
        chat = prompt if special_tokens is None else replace(prompt, special_tokens=special_tokens)
        return encode_chat(required(tokenizer, "messages"), chat, context, reach).tokens
    if not isinstance(prompt, str):
        return tuple(prompt)
    tokenizer, text = required(tokenizer, "prompt"), mended(prompt)
    _refuse_flood(tokenizer, text, context, reach, "prompt")
    return tuple(tokenizer.encode(text, special_tokens))


def _refuse_flood(tokenizer: Tokenizer, text: str, context: int | None, reach: int, field: str) -> None:
    """Tokenising takes some hundred bytes of memory for each character, so a huge text is first counted in slices."""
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
    if not tokenizer.chat_template:
        raise RequestError("messages", "this model has no chat template for messages; give it a raw prompt")
    habits, thought = habits_of(tokenizer), tokenizer.markup.thought
    turns = _quoted(tokenizer, plain_turns(chat.messages, thought))
    thinking = wants_thinking(chat, thought)
    if begun := _take_begun_reply(turns, thought) if chat.continued else None:
        thinking = "reasoning_content" in begun  # what is written decides
    variables = _quoted(tokenizer, template_variables(chat, thinking) | _tools(tokenizer, chat))
    calls = tokenizer.markup.calls
    turns = fitted(in_call_order(turns) if calls and calls.ordered_results else turns, habits)

    text = steered(with_asides_placed(habits.render(turns, variables)), thought, thinking)
    opening = opening_after(text, thought)
    if begun:
        text += opening.framing + _written(begun, thought)
        opening = Opening("content" if begun["content"] else "reasoning")
    _refuse_flood(tokenizer, text, context, reach, "messages")
    tokens = tokenizer.with_bos(tokenizer.encode_quoted(text), chat.special_tokens)
    return EncodedChat(tuple(tokens), find_marks(tokenizer, habits, turns, variables, tokens), opening)


def _tools(tokenizer: Tokenizer, chat: Chat) -> dict[str, Any]:
    """Tools that may not be called stay in the prompt, which then has the same prefix as when they may."""
    tools = plain_tools(chat)
    if tools and tokenizer.markup.calls and habits_of(tokenizer).shows_tools:
        return {"tools": tools}
    if chat.callable_tools:
        raise RequestError("tools", "this model cannot call tools: its chat template has no known form for them")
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
    if thought is None or "reasoning_content" not in begun:
        return str(begun["content"])
    return str(begun["reasoning_content"] + (begun["content"] and thought.closer + begun["content"]))


def _quoted(tokenizer: Tokenizer, value: Any) -> Any:
    """With all its text marked as text, so that no token of the template's or the markup's is found in it."""
    quoter = _quoter(tokenizer.structural_tokens)
    try:
        return _map_text(value, lambda text: quoter(mended(text)))
    except RecursionError:
        raise RequestError("messages", "messages or the template's variables are nested too deeply") from None


_quoter = cache(Quoter)


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    if isinstance(value, Mapping):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    return value


def mended(text: str) -> str:
    """Clients that cut text by UTF-16 units leave halves of surrogate pairs. Each lone one becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def whole_characters(name: str, text: str) -> None:
    """Refuse half a surrogate pair in text that replies are matched against, since no reply holds one."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(name, f"{name} holds half a surrogate pair, {text[error.start]!a}") from None
