"""OpenAI's Completions."""

import codecs
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from lanewise.core.client.infill import Infill
from lanewise.core.errors import RequestError
from lanewise.core.messages.request import MAX_TOP_LOGPROBS
from lanewise.core.text.chat import Prompt
from lanewise.core.text.replies.parts import Content
from lanewise.server.exchange import Done, Echo, Json, Text, Token
from lanewise.server.protocols.controls import Count
from lanewise.server.protocols.openai import ChoiceWriter, CommonFields, OpenAIExchange


class CompletionFields(CommonFields):
    prompt: str | list[Any]
    suffix: str = ""
    max_tokens: Count | None = None
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False


class Completion(OpenAIExchange):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    prompt_in_choice = True

    def __init__(self, body: Json, model: str) -> None:
        fields = CompletionFields.read_body(body)
        first, *others = _infills(fields) if fields.suffix else _prompts(fields.prompt)
        job = replace(fields.job(first, fields.logprobs), more_prompts=others)
        self._begin(fields, replace(job, echoes=True, prompt_logprobs=job.logprobs) if fields.echo else job, model)
        self._echo = fields.echo

    def _writer(self, index: int) -> ChoiceWriter:
        return _Continuation(self.job.prompts[index // self.job.choices] if self._echo else None, self.job.logprobs)


class _Continuation(ChoiceWriter):
    """A choice's text and logprobs, after those of its prompt if one is to be echoed."""

    def __init__(self, echoed: Prompt | Infill | None, alternatives: int | None) -> None:
        self._echoed, self._alternatives = echoed, alternatives
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0

    def whole(self, echo: Echo | None, text: Text, done: Done) -> Json:
        prompt, reply = self.chunk(echo or done), self.chunk(text)
        before, after = prompt["logprobs"], reply["logprobs"]
        logprobs = {key: before[key] + after[key] for key in before} if before and after else before or after
        return {"text": prompt["text"] + reply["text"], "logprobs": logprobs}

    def chunk(self, event: Echo | Text | Done) -> Json:
        if isinstance(event, Echo) and self._echoed is not None:
            return self._prompt(event)
        text = event if isinstance(event, Text) else Text(())
        content = "".join(part.text for part in text.parts if isinstance(part, Content))
        shown = text.tokens if self._alternatives is not None else ()
        return {"text": content, "logprobs": self._logprobs(shown, [t.piece for t in shown]) if shown else None}

    def _prompt(self, echo: Echo) -> Json:
        """Nothing comes before a prompt's first token, so that has no logprob."""
        pieces = echo.speller.prompt_pieces(echo.ids, self._echoed if isinstance(self._echoed, str) else None)
        text = self._echoed if isinstance(self._echoed, str) else b"".join(pieces).decode(errors="replace")
        if self._alternatives is None:
            return {"text": text, "logprobs": None}
        logprobs = self._logprobs([echo.speller.token(echo.ids[0], 0), *echo.scored(self._alternatives)], pieces)
        logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        self._decoder.reset()
        self._characters = len(text)
        return {"text": text, "logprobs": logprobs}

    def _logprobs(self, tokens: Sequence[Token], pieces: Sequence[bytes]) -> Json:
        return {
            "tokens": [token.spelling for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{t.spelling: t.logprob for t in (*token.alternatives, token)} for token in tokens],
            "text_offset": [self._next_offset(piece) for piece in pieces],
        }

    def _next_offset(self, piece: bytes) -> int:
        offset = self._characters
        self._characters += len(self._decoder.decode(piece))
        return offset


def _prompts(prompt: str | list[Any]) -> Sequence[Prompt | Infill]:
    """A text, a list of token ids, or a list of either."""
    if isinstance(prompt, str) or not prompt or not isinstance(prompt[0], str | list):
        return [prompt]
    for index, each in enumerate(prompt):
        if not isinstance(each, str | list):
            raise RequestError(f"prompt[{index}]", f"prompt[{index}] must be text or a list of token ids")
    return prompt


def _infills(fields: CompletionFields) -> Sequence[Prompt | Infill]:
    prefixes = _prompts(fields.prompt)
    infills = [Infill(prefix, fields.suffix, "suffix") for prefix in prefixes if isinstance(prefix, str)]
    if fields.echo or len(infills) < len(prefixes):
        raise RequestError("suffix", f"suffix cannot be combined with {'echo' if fields.echo else 'token ids'}")
    return infills
