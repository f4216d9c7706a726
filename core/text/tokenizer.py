"""A model's tokenizer, whichever kind of file it came from."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from tokenizers import AddedToken, normalizers

from lanewise.core.errors import RequestError, SetupError
from lanewise.core.text.channels import END
from lanewise.core.text.grammars.matcher import Trie
from lanewise.core.text.markup import ChooseMarkup, no_markup
from lanewise.core.text.prompts.caps import ASK, caps_of
from lanewise.core.text.prompts.forms import fitted_markup
from lanewise.core.text.quoting import BREAK, ESCAPE, ESCAPED_ESCAPE, Quoter, escaped
from lanewise.core.text.segments import Segments, encodings_of
from lanewise.core.text.vocabulary import NO_CONVENTIONS, Conventions, Vocabulary, read_vocabulary

if TYPE_CHECKING:
    from lanewise.core.weights.checkpoint import Checkpoint

_TAG = re.compile(r"[^\w\s]\S*\w\S*[^\w\s]")  # unlike the words and runs of whitespace that some files add

# Files often declare only one of the control tokens after which a model has nothing more to say.
_ENDS = frozenset(
    {
        "<end_of_turn>",
        "<|end_of_text|>",
        "<|endoftext|>",
        "<|end|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|file_sep|>",
        "<|fim_pad|>",
        "<|im_end|>",
        "<|repo_name|>",
    }
)


class Tokenizer:
    """Safe to share between threads; encoding releases the interpreter's lock."""

    def __init__(self, vocabulary: Vocabulary, markup: ChooseMarkup = no_markup) -> None:
        self._backend = vocabulary.backend
        self.bos = vocabulary.bos
        added = self._backend.get_added_tokens_decoder()
        self.chat_template = vocabulary.chat_template
        self.markup = fitted_markup(markup(self.chat_template or ""), self.chat_template or "")
        self.sampling_defaults, self.suppressed_ids = vocabulary.sampling_defaults, vocabulary.suppressed_ids
        self.named_tokens = vocabulary.named_tokens
        self.added_tokens = frozenset(token.content for token in added.values())
        self.control_tokens = frozenset(token.content for token in added.values() if token.special)
        ends = _ENDS.union(self.markup.ends)
        stops = vocabulary.stop_ids | {index for index, token in added.items() if token.content in ends}
        inner = {index for index, token in added.items() if token.content == END and self.markup.channels}
        self.stop_ids = stops - inner  # in channels, the end of a message is not that of the turn
        self._controls = {index: token.content.encode() for index, token in added.items() if token.special}
        shown = {index: name for index, name in self._controls.items() if self.markup.holds(name.decode())}
        self.pieces: Sequence[bytes] = [shown.get(index, piece) for index, piece in enumerate(vocabulary.pieces)]
        self._obey_breaks(added.values())
        self._segments = Segments(self._backend, self.chat_template or "")

    @cached_property
    def trie(self) -> Trie:
        """What grammars are matched against."""
        return Trie(self)

    @cached_property
    def structural_tokens(self) -> frozenset[str]:
        """The added tokens that only the template and the model may write. Any other is part of ordinary text."""
        quote = self.markup.calls and self.markup.calls.quote
        tags = [token for token in self.added_tokens - self.control_tokens if _TAG.fullmatch(token) or token == quote]
        framing = caps_of(self.chat_template).framing if self.chat_template and tags else ""
        return self.control_tokens | {tag for tag in tags if tag in framing or self.markup.holds(tag) or tag in _ENDS}

    @cached_property
    def quoter(self) -> Quoter:
        return Quoter(self.structural_tokens, self.chat_template or "")

    def warm_up(self) -> None:
        """Build the trie now, so that no round waits for it."""
        _ = self.trie

    def encode(self, text: str, special_tokens: bool | None = None) -> list[int]:
        """The ids of a raw prompt, in which control tokens are parsed."""
        return self.with_bos(self.encode_quoted(escaped(text)), special_tokens)

    def with_bos(self, ids: list[int], special_tokens: bool | None = None) -> list[int]:
        """With a BOS in front, if the model wants one, there is none yet, and `special_tokens` is not False."""
        first = next((token for token in ids if not self.piece(token).isspace()), None)
        return ids if self.bos is None or self.bos == first or special_tokens is False else [self.bos, *ids]

    def encode_quoted(self, text: str) -> list[int]:
        """The ids of text that the `quoter` wrote. Nothing is added."""
        return self._segments.encode(text)

    def count(self, text: str) -> int:
        """Without remembering the text."""
        return len(encodings_of(self._backend, [text])[0])

    def encode_fragment(self, text: str) -> list[int]:
        """Ids whose pieces spell exactly this text, for the middle of a reply."""
        ids = list(encodings_of(self._backend, [text])[0].ids)
        if b"".join(map(self.piece, ids)) == text.encode():
            return ids
        return [self._byte_ids[byte] for byte in text.encode() if byte in self._byte_ids]  # it was normalised

    def decode(self, ids: Iterable[int]) -> str:
        """The text of any ids, with control tokens spelt out."""
        return b"".join(self._controls.get(token) or self.piece(token) for token in ids).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        """What a token adds to a reply: nothing for control tokens outside the markup, padding and unknown ids."""
        return self.pieces[token] if 0 <= token < len(self.pieces) else b""

    def spelling(self, token: int) -> str:
        """How to show a token on its own: control tokens by name, and parts of characters as escapes."""
        return self.piece(token).decode(errors="backslashreplace") or self._backend.id_to_token(token) or ""

    @cached_property
    def _byte_ids(self) -> dict[int, int]:
        return {piece[0]: token for token, piece in enumerate(self.pieces) if len(piece) == 1}

    def _obey_breaks(self, added: Iterable[AddedToken]) -> None:
        """Have tags found before text is normalised, while a break can still hide them."""
        own, early = self._backend.normalizer, []
        for t in added:
            is_tag = _TAG.fullmatch(t.content) and (own is None or own.normalize_str(t.content) == t.content)
            if t.normalized and (t.special or is_tag):
                ways = {"single_word": t.single_word, "lstrip": t.lstrip, "rstrip": t.rstrip, "special": t.special}
                early.append(AddedToken(t.content, normalized=False, **ways))
        self._backend.add_tokens(early)
        steps = [normalizers.Replace(BREAK, ""), normalizers.Replace(ESCAPED_ESCAPE, ESCAPE)]
        self._backend.normalizer = normalizers.Sequence(steps if own is None else [*steps, own])


def load_tokenizer(
    checkpoint: Checkpoint,
    markup: ChooseMarkup = no_markup,
    conventions: Conventions = NO_CONVENTIONS,
    chat_template: str | None = None,
) -> Tokenizer | None:
    """The tokenizer in a model's files, if they have one. A `chat_template` replaces theirs."""
    if (vocabulary := read_vocabulary(checkpoint, conventions)) is None:
        return None
    if chat_template:
        try:
            caps_of(chat_template).render([ASK], {"bos_token": "", "eos_token": "", **vocabulary.named_tokens})
        except RequestError as error:
            raise SetupError(f"--chat-template-file cannot render a question: {error.message}") from None
    return Tokenizer(replace(vocabulary, chat_template=chat_template or vocabulary.chat_template), markup)
