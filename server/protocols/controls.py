"""The controls that every protocol takes, under each of the names that clients and other servers give them."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import Field

from lanewise.core.client.infill import Infill
from lanewise.core.errors import RequestError
from lanewise.core.messages.controls import Controls
from lanewise.core.text.chat import Prompt
from lanewise.server.exchange import Job
from lanewise.server.protocols.fields import Fields, Harmless, Many, agreed, unsupported
from lanewise.server.protocols.formats import FormatFields
from lanewise.server.protocols.unsupported import KNOWN

Limit = Annotated[int, Field(ge=1)] | Literal[-1]
Count = Annotated[int, Field(ge=-1)]

_SPELLINGS = {
    "max_tokens": ("max_output_tokens", "max_new_tokens", "n_predict", "num_predict", "options.num_predict"),
    "min_tokens": ("min_new_tokens",),
    "seed": ("sampling_seed", "random_seed", "options.seed"),
    "temperature": ("options.temperature",),
    "top_k": ("options.top_k",),
    "top_p": ("options.top_p",),
    "min_p": ("options.min_p",),
    "repetition_penalty": ("repeat_penalty", "options.repeat_penalty"),
    "presence_penalty": ("options.presence_penalty",),
    "frequency_penalty": ("options.frequency_penalty",),
    "cache": ("cache_prompt",),
}
_NEUTRAL = {"max_tokens": -1, "min_tokens": 0, "seed": -1, "repetition_penalty": 1}  # which yield to another spelling
_STOPS = ("stop", "stop_sequences", "options.stop")
_BANNED = -100.0


class SamplingFields(Fields):
    """These may stand in the body, or in `options`, as Ollama has them. None takes the default."""

    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    num_predict: Count | None = None
    stop: str | Many[str] | None = None


class ControlFields(SamplingFields, FormatFields):
    """Ranges are left to the core, which checks them for every kind of caller."""

    refused: ClassVar[Harmless] = KNOWN

    options: SamplingFields = SamplingFields()
    stream: bool = False
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    max_output_tokens: Limit | None = None
    max_new_tokens: Count | None = None
    n_predict: Count | None = None
    min_tokens: int | None = None
    min_new_tokens: int | None = None
    stop_sequences: Many[str] | None = None
    stop_token_ids: Many[int] = Field(default_factory=list)
    ignore_eos: bool = False
    sampling_seed: int | None = None
    random_seed: int | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float | Literal[False]] | list[Any] = Field(default_factory=dict)
    draft: bool = True
    cache: bool | None = None
    cache_prompt: bool | None = None
    cache_salt: str | None = None
    extra_key: str | None = None  # SGLang's second salt
    add_special_tokens: bool | None = None

    @property
    def salt(self) -> str | None:
        return ascii((self.cache_salt, self.extra_key)) if self.extra_key else self.cache_salt

    def job(self, prompt: Prompt | Infill, logprobs: int | None = None, names: dict[str, str] | None = None) -> Job:
        """`names` are the protocol's own for the core's fields, beyond those of these controls."""
        spelt = {control: self._spelt(control) for control in _SPELLINGS}
        stops = {name: stop for name in _STOPS if (stop := self.at(name)) is not None}
        controls = {control: value for control, (_, value) in spelt.items()} | {
            "stop": [*dict.fromkeys(s for stop in stops.values() for s in ([stop] if isinstance(stop, str) else stop))],
            "stop_token_ids": self.stop_token_ids,
            "ignore_eos": self.ignore_eos,
            "logit_bias": self._biases(),
            "draft": self.draft,
            "cache_salt": self.salt,
        }
        self._check_window(controls)
        names = {c: name for c, (name, _) in spelt.items()} | {"stop": next(iter(stops), "stop")} | (names or {})
        constraint, special_tokens = self.constraint(), self.add_special_tokens
        return Job(prompt, cast(Controls, controls), self.stream, logprobs, constraint, special_tokens, names)

    def _spelt(self, control: str) -> tuple[str, Any]:
        """OpenAI's newer limit supersedes its older one, and clients that serve both ages send both."""
        own = "max_completion_tokens" if control == "max_tokens" and self.max_completion_tokens else control
        return agreed({name: self.at(name) for name in (own, *_SPELLINGS[control])}, _NEUTRAL.get(control))

    def _biases(self) -> dict[int, float]:
        """llama.cpp also takes a list of pairs, and false for a token that must not be drawn."""
        biases = {}
        for pair in self.logit_bias.items() if isinstance(self.logit_bias, dict) else self.logit_bias:
            match pair:
                case [int() | str() as token, bias] if str(token).isdecimal() and len(str(token)) < 20:
                    biases[int(token)] = _BANNED if bias is False else bias
                case _:
                    raise RequestError("logit_bias", "logit_bias must map token ids to numbers, or list such pairs")
        return biases

    def _check_window(self, controls: dict[str, Any]) -> None:
        """Penalties look at all the tokens. A window for them asks for nothing as long as there is none."""
        penalised = controls["presence_penalty"] or controls["frequency_penalty"]
        if penalised or controls["repetition_penalty"] not in (None, 1):
            for name in ("repeat_last_n", "options.repeat_last_n"):
                if self.at(name) not in (None, -1):
                    raise unsupported(name, " beside a penalty, except as -1")


class ChoiceFields(ControlFields):
    """The controls of a protocol that can give several replies to a prompt."""

    n: int | None = Field(None, ge=1)
    n_cmpl: int | None = Field(None, ge=1)  # llama.cpp's spelling
    best_of: int = 1

    def job(self, prompt: Prompt | Infill, logprobs: int | None = None, names: dict[str, str] | None = None) -> Job:
        name, choices = agreed({"n": self.n, "n_cmpl": self.n_cmpl}, neutral=1)
        if self.best_of not in (1, choices):
            raise unsupported("best_of", ", except as 1 or as n")
        return replace(super().job(prompt, logprobs, {"n": name} | (names or {})), choices=choices or 1)
