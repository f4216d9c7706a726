"""Qwen3.5's replies: reasoning that the prompt opens, and calls with a tag for each argument."""

from lanewise.core.text.markup import FUNCTION_TAGS, JSON_IN_TAGS, THINK, Markup


def markup(template: str) -> Markup:
    """Some publishers give their files Qwen3's template, which asks for calls in JSON."""
    return Markup(THINK, FUNCTION_TAGS if "<function=" in template else JSON_IN_TAGS)
