"""What a conversation's tool loop will look like once the user has asked the next question."""

from dataclasses import replace
from itertools import takewhile

from lanewise.core.images.processor import Frame
from lanewise.core.text.chat import Chat
from lanewise.core.text.prompts.caps import ASK, common_length
from lanewise.core.text.prompts.prompt import EncodedChat, encode_chat
from lanewise.core.text.tokenizer import Tokenizer


def is_tool_loop(chat: Chat) -> bool:
    since_question = takewhile(lambda message: message.get("role") != "user", reversed(chat.messages))
    return not chat.continued and any(message.get("role") == "tool" for message in since_question)


def before_next_question(tokenizer: Tokenizer, chat: Chat, context: int) -> tuple[tuple[int, ...], tuple[Frame, ...]]:
    """The tokens and frames that the next question's prompt will start with, whatever the reply to this chat is."""

    def encode(reply: str) -> EncodedChat:
        messages = [*chat.messages, {"role": "assistant", "content": reply}, ASK]
        return encode_chat(tokenizer, replace(chat, messages=messages), context)

    encoded = encode("Yes")
    return encoded.tokens[: common_length(encoded.tokens, encode("<").tokens)], encoded.frames
