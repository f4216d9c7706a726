"""How a forced call opens: in the template's whitespace and the tokenizer's tokens, so the next turn is cached."""

import os
import re
from dataclasses import replace
from itertools import accumulate

from lanewise.core.text.chat import Chat, Message, Tool
from lanewise.core.text.grammars.demand import Openers
from lanewise.core.text.grammars.lark import Spelling
from lanewise.core.text.markup import Calls, Marker, Opening
from lanewise.core.text.prompts.prompt import encode_chat
from lanewise.core.text.tokenizer import Tokenizer

_PROBE = Tool("lanewise_probe", "Probe.")
_CALL = {"id": "probe0001", "type": "function", "function": {"name": _PROBE.name, "arguments": "{}"}}


def openers_of(tokenizer: Tokenizer, chat: Chat, form: Calls, opening: Opening) -> Openers:
    thought, names = tokenizer.markup.thought, [tool.name for tool in chat.callable_tools]
    opener, closer = (Marker.of(text) for text in ((thought.opener, thought.closer) if thought else ("", "")))
    direct, reasoned = opening.framing, closer.after
    if chat.continued and chat.messages[-1].get("content"):
        direct = form.before
    elif opening.part != "reasoning":
        before, gap, prompt = _around_call(tokenizer, chat, form, "")
        if before and (opening.part == "content" or not before.endswith(closer.tag)):
            direct = gap.removeprefix(prompt[len(prompt.rstrip()) :])
    if opening.part != "content":
        before, gap, _ = _around_call(tokenizer, chat, form, "Hm.")
        reasoned = gap if before.endswith(closer.tag) else reasoned
    return Openers(
        thought=_in_tokens(tokenizer, "", opener.tag, [opener.after]),
        direct=_in_tokens(tokenizer, "", direct + form.opener, names),
        reasoned=_in_tokens(tokenizer, closer.tag, reasoned + form.opener, names),
        further=_with_added_tokens(tokenizer, form.between + form.call.partition("{name}")[0]),
    )


def _around_call(tokenizer: Tokenizer, chat: Chat, form: Calls, reasoning: str) -> tuple[str, str, str]:
    """A prompt with a past reply that is one call: up to the whitespace before that, and the whitespace.

    The third is the prompt that the reply answered.
    """
    reply = {"role": "assistant", "content": "", "reasoning_content": reasoning, "tool_calls": [_CALL]}
    result = {"role": "tool", "tool_call_id": _CALL["id"], "content": "Done."}
    messages: list[Message] = [{"role": "user", "content": "Go."}, reply, result]
    probe = replace(chat, messages=messages, tools=[_PROBE], tool_choice="auto", continued=False)
    text, asked = (
        tokenizer.decode(encode_chat(tokenizer, replace(probe, messages=turns)).tokens)
        for turns in (messages, messages[:1])
    )
    before = text.rpartition(form.opener + _PROBE.name)[0]
    return before.rstrip(), before[len(before.rstrip()) :], asked


def _in_tokens(tokenizer: Tokenizer, before: str, text: str, followers: list[str]) -> Spelling:
    """The text in the tokens that it has whatever follows. Its ends stay free where they share a token with others."""
    tokens = os.path.commonprefix([tokenizer.encode_fragment(before + text + after) for after in followers])  # noqa: RUF071
    whole, start = (before + text).encode(), len(before.encode())
    offsets = enumerate(accumulate((len(tokenizer.piece(token)) for token in tokens), initial=0))
    cuts = [(index, at) for index, at in offsets if start <= at <= len(whole) and _starts_character(whole, at)]
    if len(cuts) < 2:
        return ((text, ()),)
    (first, begin), (last, end) = cuts[0], cuts[-1]
    exact = whole[begin:end].decode(), tuple(tokens[first:last])
    return (whole[start:begin].decode(), ()), exact, (whole[end:].decode(), ())


def _starts_character(text: bytes, at: int) -> bool:
    return at == len(text) or text[at] & 0xC0 != 0x80


def _with_added_tokens(tokenizer: Tokenizer, text: str) -> Spelling:
    """The text with only its added tokens fixed. llguidance drops every other way that starts with a fixed token."""
    added = sorted(
        (token for token in tokenizer.added_tokens if token.strip() and token in text), key=len, reverse=True
    )
    runs = re.split(f"({'|'.join(map(re.escape, added))})", text) if added else [text]
    return tuple((run, tuple(tokenizer.encode_fragment(run)) if run in added else ()) for run in runs)
