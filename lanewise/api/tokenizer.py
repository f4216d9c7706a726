"""A loaded model's tokenizer, as callers see it."""

from typing import Unpack

from lanewise.api.arguments import AnyPrompt, ChatArguments, Ids, as_prompt, plain, refuse_unknown
from lanewise.core.client.engine_client import EngineClient
from lanewise.core.errors import RequestError
from lanewise.core.text.prompts.prompt import required


class EngineTokenizer:
    """Turns prompts into the token ids that the model reads, and ids into text."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client

    def encode(self, prompt: AnyPrompt, *, add_special_tokens: bool = True, **chat: Unpack[ChatArguments]) -> list[int]:
        """The very ids that a call with this text, or with these messages and arguments, gives the model."""
        refuse_unknown(chat, ChatArguments)
        return list(self._client.encode(as_prompt(prompt, chat), None if add_special_tokens else False))

    def decode(self, token_ids: Ids) -> str:
        """Their text, with control tokens spelt out."""
        ids, vocab = plain(token_ids), self._client.summary.vocab
        if not isinstance(ids, list | range) or not all(type(token) is int and 0 <= token < vocab for token in ids):
            raise RequestError("token_ids", f"token_ids must be a list of integers from 0 to {vocab - 1}")
        return required(self._client.tokenizer, "token_ids").decode(ids)
