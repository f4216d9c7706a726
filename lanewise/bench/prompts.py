"""The prompts that a drafter is measured on."""

import json
import re
from importlib.resources import files

from lanewise.core.errors import SetupError

_FENCE = re.compile(r"(?:```+|~~~+) *+\w*")  # of a Markdown code block, with any language


def default_prompts() -> dict[str, list[str]]:
    return parse_prompts(files(__package__).joinpath("prompts.jsonl").read_text("utf-8"), "the default prompts")


def parse_prompts(text: str, source: str) -> dict[str, list[str]]:
    """By kind. A line is a prompt as it stands, or a JSON object with a "prompt" and perhaps a "kind".

    A line that begins with # or // is a comment. A Markdown fence is passed over too.
    """
    kinds: dict[str, list[str]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.lstrip().startswith(("#", "//")) or _FENCE.fullmatch(line.strip()):
            continue
        try:
            entry = json.loads(line) if line.lstrip().startswith("{") else {"prompt": line.strip()}
        except (ValueError, RecursionError) as error:
            raise SetupError(f"line {number} of {source} is not valid JSON: {error}") from None
        if not isinstance(entry.get("prompt"), str) or not entry["prompt"]:
            raise SetupError(f'line {number} of {source} has no text under "prompt"')
        kinds.setdefault(str(entry.get("kind", "prompts")), []).append(entry["prompt"])
    if not kinds:
        raise SetupError(f"{source} holds no prompts")
    return kinds
