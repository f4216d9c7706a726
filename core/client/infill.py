"""The prompt that asks a model for the text between a prefix and a suffix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lanewise.core.errors import RequestError
from lanewise.core.messages.request import InfillRules, Request
from lanewise.core.text.prompts.prompt import encode_prompt
from lanewise.core.text.tokenizer import Tokenizer

_MARKS = (  # the tokens before the prefix, the suffix and the middle
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
)
_PROJECT_MARKS = (("<|repo_name|>", "<|file_sep|>"), ("<repo_name>", "<file_sep>"))  # before a project, and each file


@dataclass(frozen=True)
class Infill:
    """A gap in a file, to be filled."""

    prefix: str
    suffix: str
    field: str  # of the request, for errors
    files: Sequence[tuple[str, str]] = ()  # the names and texts of others, which the model reads first
    rules: InfillRules | None = None


def infill_request(
    tokenizer: Tokenizer | None,
    infill: Infill,
    request_of: Callable[[tuple[int, ...]], Request],
    context: int,
    special_tokens: bool | None,
) -> Request:
    """What `request_of` makes of a gap's tokens. A token that the caller's text spells stays text."""
    if not (tokenizer and (marks := _known(tokenizer, _MARKS))):
        message = f"{infill.field} needs a model with fill-in tokens, such as {_MARKS[0][0]}, and this one has none"
        raise RequestError(infill.field, message, "unsupported_parameter")
    project = _known(tokenizer, _PROJECT_MARKS)

    def write(given: tuple[str, str, Sequence[tuple[str, str]]]) -> str:
        prefix, suffix, files = given
        return f"{_other_files(files, project)}{marks[0]}{prefix}{marks[1]}{suffix}{marks[2]}"

    texts = infill.prefix, infill.suffix, infill.files
    encode_prompt(tokenizer, write(texts), context)  # refuses a flood before it is quoted
    tokens = tokenizer.with_bos(tokenizer.encode_quoted(tokenizer.quoter(write, texts)), special_tokens)
    request = request_of(tuple(tokens))
    return replace(request, ends=() if request.ignore_eos else (*marks, *project), infill=infill.rules)


def _known(tokenizer: Tokenizer, spellings: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    return next((tokens for tokens in spellings if tokenizer.added_tokens.issuperset(tokens)), ())


def _other_files(files: Sequence[tuple[str, str]], project: Sequence[str]) -> str:
    """A request names neither its project nor the file with the gap, so both get a stock name."""
    if not (files and project):
        return "".join(f"{text}\n\n" for _, text in files)
    start, separator = project
    return f"{start}project\n" + "".join(f"{separator}{name}\n{text}" for name, text in (*files, ("file", "")))
