"""Qwen3's replies: reasoning that the model opens, and calls in JSON."""

from lanewise.core.text.markup import JSON_IN_TAGS, THINK, Markup


def markup(template: str) -> Markup:
    """The Instruct models do not reason, and their templates know nothing of it."""
    return Markup(THINK if "</think>" in template else None, JSON_IN_TAGS)
