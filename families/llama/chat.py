"""Many models share Llama's layout and little else, so the template says how each writes its replies."""

from lanewise.core.text.markup import JSON_IN_TAGS, THINK, Calls, Markup, Thought

_BARE_JSON = Calls('{"name": "{name}", "parameters": {arguments}}', alone=True)  # Llama 3.1 to 3.3
_THOUGHTS = (THINK, Thought("[THINK]", "[/THINK]"), Thought("<seed:think>", "</seed:think>"))


def markup(template: str) -> Markup:
    """The core reads any other form of call off the template."""
    return Markup(
        next((thought for thought in _THOUGHTS if thought.closer.strip() in template), None), _calls(template)
    )


def _calls(template: str) -> Calls | None:
    if "<tool_call>" in template and '"arguments' in template:
        return JSON_IN_TAGS
    return _BARE_JSON if '"parameters": ' in template and "<|start_header_id|>" in template else None
