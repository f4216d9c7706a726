"""Every form of markup, those of families still to come included, and ways to write and read replies in them."""

import json
from dataclasses import dataclass, field, replace
from functools import cache

from lanewise.core.client.chats import reply_parser
from lanewise.core.text.chat import Chat, Tool
from lanewise.core.text.replies.parser import joined
from lanewise.core.text.replies.parts import CallArguments, CallStart, Content, Reasoning
from lanewise.families import gemma4, gpt_oss, qwen3
from lanewise.families.deepseek4 import chat as deepseek4
from lanewise.families.laguna import chat as laguna
from lanewise.families.llama import chat as llama
from lanewise.families.qwen35 import chat as qwen35
from lanewise.families.ricursive import chat as ricursive
from tests.support import chat_templates as templates
from tests.support.chat_models import CONTROL, MARKERS, chat_tokenizer
from tests.support.requests import request_for

_DEEPSEEK_CONTROL = [f"<\uff5c{name}\uff5c>" for name in ("begin▁of▁sentence", "User", "Assistant", "end▁of▁sentence")]
_LAGUNA_CONTROL = (*MARKERS[:4], "<assistant>", "</assistant>", "\u3008|EOS|\u3009")  # files differ on the markers
_HARMONY_CONTROL = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")]
_GEMMA_MARKERS = [tag for name in ("channel", "tool_call", "tool_response") for tag in (f"<|{name}>", f"<{name}|>")]
_GEMMA_MARKERS += ['<|"|>']

# For each form: its template or that template's place among the fixtures, its markup, and its added tokens.
_FORMS = {
    "tagged": (templates.TAGGED, qwen35.markup, CONTROL, MARKERS),
    "json": (templates.JSON, qwen3.markup, CONTROL, MARKERS),
    "bare": (templates.BARE, llama.markup, ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"), ()),
    "plain": (templates.PLAIN, llama.markup, CONTROL, ()),
    "channels": (templates.CHANNELS, gpt_oss.FAMILY.markup, _HARMONY_CONTROL, ()),
    "quoted": (templates.QUOTED, gemma4.FAMILY.markup, ("<|turn>", "<turn|>"), _GEMMA_MARKERS),
    "qwen35": (templates.REAL_QWEN35, qwen35.markup, CONTROL, MARKERS),
    "ricursive": ("ricursive/release/chat_template.jinja", ricursive.markup, CONTROL, ()),
    "laguna": ("laguna/poolside-Laguna-S-2.1.jinja", laguna.markup, _LAGUNA_CONTROL, ()),
    "laguna-xs": (laguna.TEMPLATE, laguna.markup, _LAGUNA_CONTROL[4:], _LAGUNA_CONTROL[:4]),
    "deepseek4": (
        "deepseek4/deepseek-ai-DeepSeek-V4-Flash-0731.jinja",
        deepseek4.markup,
        _DEEPSEEK_CONTROL,
        ("<think>", "</think>", deepseek4.DSML),
    ),
}
REASONING_FORMS = ["tagged", "json", "quoted", "qwen35", "ricursive", "laguna", "laguna-xs", "deepseek4"]
CALLING_FORMS = [*REASONING_FORMS, "bare"]

ASK = {"role": "user", "content": "What is the weather?"}
WEATHER = Tool(
    "weather",
    "Look up a forecast.",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "array", "items": {"type": "integer"}}},
        "required": ["city"],
        "additionalProperties": False,
    },
)
CLOCK = Tool("clock", "Tell the time.", {"type": "object", "properties": {}, "additionalProperties": False})


@cache
def tokenizer_for(form):
    template, markup, control, markers = _FORMS[form]
    source = templates.real_template(template) if template.endswith(".jinja") else template
    return chat_tokenizer(source, markup, control, markers)


def asking(**fields):
    return replace(Chat([ASK], tools=[WEATHER, CLOCK]), **fields)


def parser_for(form, chat):
    return reply_parser(tokenizer_for(form), chat, request_for(tokenizer_for(form), chat))


def parts_of(parser, *pieces):
    return joined([part for piece in pieces for part in parser.feed(piece)] + parser.finish())


@dataclass
class Said:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments)

    @classmethod
    def of(cls, parts):
        """From joined parts."""
        names = [part.name for part in parts if isinstance(part, CallStart)]
        arguments = [json.loads(part.text) for part in parts if isinstance(part, CallArguments)]
        texts = ["".join(part.text for part in parts if isinstance(part, kind)) for kind in (Reasoning, Content)]
        return cls(*texts, list(zip(names, arguments, strict=True)))

    def message(self):
        calls = [{"id": "c", "function": {"name": name, "arguments": json.dumps(given)}} for name, given in self.calls]
        return {"role": "assistant", "content": self.content, "reasoning_content": self.reasoning, "tool_calls": calls}


def thought_tags(form):
    thought = tokenizer_for(form).markup.thought
    return thought.opener.strip(), thought.closer.strip()


def rendered(form, chat):
    tokenizer = tokenizer_for(form)
    return tokenizer.decode(request_for(tokenizer, chat).prompt)


def as_the_template_writes(form, chat, said):
    """The text of a reply to the chat, taken from the prompt of the turn after it."""
    tokenizer, prompt = tokenizer_for(form), rendered(form, chat)
    after = replace(chat, messages=[*chat.messages, said.message(), {"role": "tool", "content": "Done."}])
    later = rendered(form, after)
    assert later.startswith(prompt)
    reply = later.removeprefix(prompt)
    return min((reply.partition(tokenizer.decode([stop]))[0] for stop in tokenizer.stop_ids), key=len)
