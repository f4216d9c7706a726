"""Ripple's text: how it is split before merging, and how replies hold reasoning and calls."""

from lanewise.core.text.byte_level import PreTokenizer, words
from lanewise.core.text.markup import JSON_IN_TAGS, Markup, Thought
from lanewise.core.text.vocabulary import Conventions

CONVENTIONS = Conventions(PreTokenizer((words(r"\p{L}", r"\p{N}{1,3}"),)))  # cl100k's, which a GGUF calls dbrx


def markup(template: str) -> Markup:
    """The model decides whether to reason. No marker has a token of its own."""
    return Markup(Thought("<think>\n", "\n</think>\n"), JSON_IN_TAGS)
