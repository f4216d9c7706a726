"""A chat's request, without a client."""

from lanewise.core.client.chats import chat_request
from lanewise.core.messages.controls import make_request


def request_for(tokenizer, chat, controls=None, constraint=None):
    def request_of(tokens):
        return make_request(tokens, controls or {}, tokenizer.sampling_defaults)

    return chat_request(tokenizer, chat, request_of, constraint=constraint)
