"""What a chat adds to its request, and how the reply to that request is read."""

from collections.abc import Callable
from dataclasses import replace

from lanewise.core.errors import RequestError
from lanewise.core.messages.request import Request, Thinking
from lanewise.core.text.channels import END
from lanewise.core.text.chat import Chat
from lanewise.core.text.grammars.constraints import Constraint
from lanewise.core.text.grammars.enforcement import reply_grammar
from lanewise.core.text.markup import Opening
from lanewise.core.text.prompts.prompt import encode_chat
from lanewise.core.text.prompts.thinking import budget_of, opening_after
from lanewise.core.text.replies.parser import ReplyParser
from lanewise.core.text.tokenizer import Tokenizer

_TAIL = 16  # tokens that hold any tag at a prompt's end


def chat_request(
    tokenizer: Tokenizer,
    chat: Chat,
    request_of: Callable[[tuple[int, ...]], Request],
    context: int | None = None,
    constraint: Constraint | None = None,
) -> Request:
    """The request for a chat's reply: what `request_of` makes of its tokens, with its grammar and its reasoning."""
    encoded = encode_chat(tokenizer, chat, context)
    request = request_of(encoded.tokens)
    grammar = reply_grammar(tokenizer, chat, encoded.opening, constraint)
    if grammar and request.ignore_eos:
        raise RequestError("ignore_eos", "ignore_eos cannot be combined with a response format or enforced tools")
    return replace(
        request,
        ends=() if request.ignore_eos else tokenizer.markup.ends,
        checkpoints=encoded.checkpoints,
        frames=encoded.frames,
        grammar=grammar,
        thinking=_thinking(tokenizer, chat, encoded.opening),
    )


def reply_parser(tokenizer: Tokenizer, chat: Chat, request: Request) -> ReplyParser:
    framing = opening_after(tokenizer.decode(request.prompt[-_TAIL:]), tokenizer.markup.thought).framing
    if request.thinking is None:
        opening = Opening("content", framing)
    else:
        opening = Opening("either" if request.thinking.opener else "reasoning", framing)
    return ReplyParser(tokenizer.markup, chat, opening, guided=request.grammar is not None)


def _thinking(tokenizer: Tokenizer, chat: Chat, opening: Opening) -> Thinking | None:
    thought, calls = tokenizer.markup.thought, tokenizer.markup.calls
    if thought is None or opening.part == "content":
        return None
    call = [calls.opener] if calls and chat.callable_tools and not calls.alone else []  # no budget cuts into a call
    closer = thought.closer.rstrip() if chat.must_call else thought.closer  # the grammar spells the rest
    return Thinking(
        opener=thought.opener.strip() if opening.part == "either" else "",
        closers=(END,) if tokenizer.markup.channels else (thought.closer.strip(), *call),
        budget=budget_of(chat, tokenizer.chat_template or ""),
        closing=tuple(tokenizer.encode_fragment(closer)),
    )
