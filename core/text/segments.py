"""Agents resend a whole conversation with every turn. Its turns are tokenised once."""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import tokenizers
from tokenizers import AddedToken

from lanewise.core.errors import RequestError

CAPACITY = 1 << 23  # characters, some two million tokens
_ENTRY_COST = 256  # in characters, so that short segments are bounded too
_BATCH = 1 << 17  # characters


class Segments:
    """Cuts text before the template's added tokens, where the tokenizer cuts it too, and remembers the latest."""

    def __init__(self, backend: tokenizers.Tokenizer, template: str, capacity: int = CAPACITY) -> None:
        added = backend.get_added_tokens_decoder().values()
        cuts = [re.escape(token.content) for token in added if token.content in template and _parts_text(token, added)]
        self._cuts = re.compile("|".join(cuts) or "(?!)")
        self._backend = backend
        self._room = capacity
        self._known: OrderedDict[str, array[int]] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, text: str) -> list[int]:
        starts = [0, *(cut.start() for cut in self._cuts.finditer(text))]
        segments = [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]
        with self._lock:
            found = {segment: self._known[segment] for segment in segments if segment in self._known}
        for new in _batches(set(segments) - found.keys()):
            encodings = encodings_of(self._backend, new)
            found |= {segment: array("I", encoding.ids) for segment, encoding in zip(new, encodings, strict=True)}
        self._remember(found)
        ids = array("I")
        for segment in segments:
            ids += found[segment]
        return ids.tolist()

    def _remember(self, used: dict[str, "array[int]"]) -> None:
        with self._lock:
            for segment, ids in used.items():
                if self._known.pop(segment, None) is None:
                    self._room -= len(segment) + _ENTRY_COST
                self._known[segment] = ids
            while self._room < 0:
                self._room += len(self._known.popitem(last=False)[0]) + _ENTRY_COST


@contextmanager
def refusing(whose: str) -> Iterator[None]:
    """A damaged tokenizer can load, and then fail on some texts alone."""
    try:
        yield
    except Exception as error:  # the library raises nothing narrower
        raise RequestError("prompt", f"{whose} tokenizer cannot encode the prompt: {error!r:.200}") from error


def encodings_of(backend: tokenizers.Tokenizer, texts: list[str]) -> list[tokenizers.Encoding]:
    with refusing("this model's"):
        return list(backend.encode_batch_fast(texts, add_special_tokens=False))


def _batches(segments: Collection[str]) -> Iterator[list[str]]:
    """All callers' batches share one pool of threads, so none may be long. A lone segment runs outside that pool."""
    batch: list[str] = []
    size = 0
    for segment in segments:
        if batch and size + len(segment) > _BATCH:
            yield batch
            batch, size = [], 0
        batch.append(segment)
        size += len(segment)
    if batch:
        yield batch


def _parts_text(token: AddedToken, added: Collection[AddedToken]) -> bool:
    """Whether a token always starts afresh: it ignores what precedes it, and no other token can reach into it."""
    if token.lstrip or token.single_word or token.normalized or token.content[:1].isspace():
        return False
    tails = (other.content[start:] for other in added for start in range(1, len(other.content)))
    reached = any(tail.startswith(token.content) or token.content.startswith(tail) for tail in tails)
    return not reached and not any(other.single_word for other in added)
