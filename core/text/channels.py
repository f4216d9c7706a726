"""Harmony, OpenAI's form of a reply in channels.

A reply is a run of messages. Each has a header, which names its channel and perhaps a tool, and then a text. Reasoning
is in the channel `analysis`, the answer in `final`, and calls, with any remark before them, in `commentary`.
"""

from lanewise.core.text.markup import Calls, Markup, Thought

START, CHANNEL, MESSAGE, END = "<|start|>assistant", "<|channel|>", "<|message|>", "<|end|>"
TO_TOOL, AS_JSON = " to=functions.", "<|constrain|>json"

HARMONY = Markup(
    Thought(f"{CHANNEL}analysis{MESSAGE}", END + START, answer=f"{CHANNEL}final{MESSAGE}"),
    Calls(f"{TO_TOOL}{{name}}{CHANNEL}commentary {AS_JSON}{MESSAGE}{{arguments}}"),
    ends=("<|return|>", "<|call|>"),
)
