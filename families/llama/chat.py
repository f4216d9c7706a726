"""Many models share Llama's layout and little else, so the template says how each writes its replies."""

from lanewise.core.text.markup import JSON_IN_TAGS, THINK, Calls, Markup

_BARE_JSON = Calls('{"name": "{name}", "parameters": {arguments}}', alone=True)  # Llama 3.1 to 3.3


def markup(template: str) -> Markup:
    return Markup(THINK if "</think>" in template else None, _calls(template))


def _calls(template: str) -> Calls | None:
    if "<tool_call>" in template and '"arguments' in template:
        return JSON_IN_TAGS
    return _BARE_JSON if '"parameters": ' in template and "<|start_header_id|>" in template else None
