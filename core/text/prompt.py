"""From what a caller wrote, be it text, token ids or a chat, to the ids that the model reads."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import takewhile
from typing import Any

from lanewise.core.errors import RequestError
from lanewise.core.text.chat import Chat, Prompt
from lanewise.core.text.template import render
from lanewise.core.text.tokenizer import Quoter, Tokenizer

_ROLES = ("system", "developer", "user", "assistant", "tool")


def encode_prompt(tokenizer: Tokenizer | None, prompt: Prompt) -> tuple[int, ...]:
    if not isinstance(prompt, str | Chat):
        return tuple(prompt)
    name = "prompt" if isinstance(prompt, str) else "messages"
    if tokenizer is None:
        raise RequestError(name, f"this model has no tokenizer, so it takes a prompt of token ids, not text in {name}")
    if isinstance(prompt, str):
        return tuple(tokenizer.encode(_mended(prompt)))
    return tuple(tokenizer.encode_quoted(_mended(_render_chat(tokenizer, prompt))))


def _render_chat(tokenizer: Tokenizer, chat: Chat) -> str:
    source = tokenizer.chat_template
    if not source:
        raise RequestError("messages", "this model has no chat template for messages; give it a raw prompt")
    if not chat.messages:
        raise RequestError("messages", "messages must hold at least one message")
    messages = _one_system_message([_plain(f"messages[{i}]", message) for i, message in enumerate(chat.messages)])

    # A reply may carry the markup that the model itself writes, such as <think>. Other text carries none.
    markup = tokenizer.control_tokens | {token for token in tokenizer.added_tokens if token in source}
    in_replies, elsewhere = _quoter(tokenizer.control_tokens), _quoter(markup)
    try:
        quoted = [_quote(message, in_replies if message["role"] == "assistant" else elsewhere) for message in messages]
        variables = _quote(chat.variables, elsewhere)
    except RecursionError:
        raise RequestError("messages", "messages or the template's variables are nested too deeply") from None
    defaults = {**tokenizer.named_tokens, "add_generation_prompt": True, "tools": None, "documents": None}
    return render(source, {**defaults, **variables, "messages": quoted})


def _plain(name: str, message: object) -> dict[str, Any]:
    """A message as templates expect it: a role that they know, content as one string, and no nulls."""
    if not isinstance(message, Mapping):
        raise RequestError(name, f"{name} must be an object with a role and content")
    if (role := message.get("role")) not in _ROLES:
        raise RequestError(f"{name}.role", f"{name}.role must be one of {', '.join(_ROLES)}, not {role!r:.40}")
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = "".join(_part_text(f"{name}.content[{i}]", part) for i, part in enumerate(content))
    elif content is None and role == "assistant":
        content = ""
    elif not isinstance(content, str):
        raise RequestError(f"{name}.content", f"{name}.content must be a string or a list of text parts")
    given = {key: value for key, value in message.items() if value is not None}
    return {**given, "role": "system" if role == "developer" else role, "content": content}


def _part_text(name: str, part: object) -> str:
    if isinstance(part, Mapping) and (kind := part.get("type")) != "text":
        raise RequestError(name, f"{name} has the type {kind!r:.40}, but only text is supported")
    if not isinstance(part, Mapping) or not isinstance(text := part.get("text"), str):
        raise RequestError(name, f'{name} must have the form {{"type": "text", "text": "..."}}')
    return text


def _one_system_message(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Clients open with system and developer messages alike, and many templates allow only one."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(leading) < 2:
        return messages
    return [{"role": "system", "content": "\n\n".join(m["content"] for m in leading)}, *messages[len(leading) :]]


_quoter = cache(Quoter)


def _quote(value: Any, quote: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, Mapping):
        return {_quote(key, quote): _quote(item, quote) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_quote(item, quote) for item in value]
    return value


def _mended(text: str) -> str:
    """Clients that cut text by UTF-16 units leave halves of surrogate pairs. Each lone one becomes U+FFFD."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def whole_characters(name: str, text: str) -> None:
    """Refuse half a surrogate pair in text that replies are matched against, since no reply holds one."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(name, f"{name} holds half a surrogate pair, {text[error.start]!a}") from None
