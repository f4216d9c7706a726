"""SmolLM3's replies: reasoning that the model opens, and calls in JSON. Its template shows both as content."""

from lanewise.core.text.markup import JSON_IN_TAGS, THINK, Markup


def markup(template: str) -> Markup:
    return Markup(THINK, JSON_IN_TAGS)
