"""From what a caller wants scored to its request, and from that request's updates to a `Score`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lanewise.api.arguments import AnyPrompt, ChatArguments, Ids, as_prompt, plain, refuse_unknown
from lanewise.core.client.engine_client import EngineClient
from lanewise.core.errors import RequestError
from lanewise.core.images.processor import Frame
from lanewise.core.messages.controls import Controls, namespace_of
from lanewise.core.messages.request import Request, Update
from lanewise.core.text.chat import Chat
from lanewise.core.text.prompts.caps import common_length
from lanewise.core.text.prompts.prompt import encode_prompt, required
from lanewise.core.text.quoting import mended
from lanewise.reply import Score

Scorable = str | Ids | tuple[AnyPrompt, str | Ids]  # a whole text, or a context and its continuation


class ScoreArguments(ChatArguments, total=False):
    """What a caller can set about scoring. A chat's arguments are for contexts that are messages."""

    top_logprobs: int | None
    cache: bool
    cache_salt: str | None


def is_batch(texts: Any) -> bool:
    """Whether this is a list of things to score, and not one of them. Only a tuple is a pair here."""
    if isinstance(texts, np.ndarray | torch.Tensor):
        return texts.ndim > 1 or (isinstance(texts, np.ndarray) and texts.dtype.kind in "UO")
    if isinstance(texts, str | bytes) or not isinstance(texts, Sequence):
        return False
    return not texts or (_is_text(texts[0]) and not (isinstance(texts, tuple) and len(texts) == 2))


def prepare_score(client: EngineClient, text: Any, arguments: Mapping[str, Any]) -> Request:
    refuse_unknown(arguments, ScoreArguments)
    frames: tuple[Frame, ...] = ()
    if isinstance(text, list | tuple) and len(text) == 2 and _is_text(text[0]):
        tokens, first, frames = _joined(client, text[0], text[1], arguments)
    elif isinstance(prompt := as_prompt(text, arguments), Chat):
        raise RequestError("prompt", "chat messages are scored as a pair of the messages and a reply to them")
    else:
        tokens, first = encode_prompt(client.tokenizer, prompt, client.summary.context), 1
    controls = Controls(max_tokens=0, cache=arguments.get("cache", True), cache_salt=arguments.get("cache_salt"))
    try:
        return client.prepare(
            tokens, controls, score_from=first, prompt_logprobs=plain(arguments.get("top_logprobs")) or 0, frames=frames
        )
    except RequestError as error:
        names = (part.replace("prompt_logprobs", "top_logprobs") for part in (error.field, error.message))
        raise RequestError(next(names), next(names), error.code) from None


def score_of(request: Request, updates: Sequence[Update]) -> Score:
    scores = [score for update in updates for score in update.prompt_scores]
    return Score(
        token_ids=list(request.prompt[request.score_from :]),
        logprobs=[score.logprob for score in scores],
        ranks=[score.rank for score in scores],
        top_logprobs=[dict(score.top) for score in scores if request.prompt_logprobs],
        cached_tokens=updates[0].cached_tokens or 0,
    )


def _is_text(item: object) -> bool:
    """Whether an item is itself something to score, and so neither a token id nor a message."""
    return isinstance(item, Sequence) or (isinstance(item, np.ndarray | torch.Tensor) and item.ndim > 0)


def _joined(
    client: EngineClient, context: object, continuation: object, arguments: Mapping[str, Any]
) -> tuple[tuple[int, ...], int, tuple[Frame, ...]]:
    """The tokens of both, the first that is scored, and any frames. Texts are tokenised as one."""
    before, after = as_prompt(context, arguments), as_prompt(continuation)
    start, frames = client.encode_with_frames(before, namespace=namespace_of("", arguments.get("cache_salt")))
    if isinstance(after, Chat):
        raise RequestError("prompt", "a continuation must be text or a list of token ids")
    if not isinstance(after, str):
        tokens = (*start, *after)
    elif isinstance(before, str):
        tokens = client.encode(before + after)
    else:
        client.encode(after)  # refuses a flood
        tokens = (*start, *required(client.tokenizer, "prompt").encode_fragment(mended(after)))
    if not (first := common_length(start, tokens)):
        raise RequestError("prompt", "a context must hold at least one whole token, for its continuation to follow")
    return tokens, first, frames
