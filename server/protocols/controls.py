"""The controls that every protocol takes under the same names, whether or not its maker has them."""

from typing import cast

from pydantic import Field

from lanewise.core.errors import RequestError
from lanewise.core.lanes.controls import Controls
from lanewise.server.protocols.fields import Fields, Harmless, Many

OTHER_SERVERS: Harmless = {
    "n": (1,),
    "best_of": (1,),
    "grammar": ("",),
    "json_schema": (),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "thinking_token_budget": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "include_stop_str_in_output": (False,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "n_predict": (-1,),
    "repeat_penalty": (1,),
    "typical_p": (1,),
    "tfs_z": (1,),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
}


class ControlFields(Fields):
    """Ranges are left to the core, which checks them for every kind of caller. None takes the model's default."""

    stream: bool = False
    stop: str | Many[str] | None = None
    ignore_eos: bool = False
    draft: bool = True
    cache: bool = True
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] = Field(default_factory=dict)

    def controls(self, max_tokens: int | None) -> Controls:
        try:
            logit_bias = {int(token): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise RequestError("logit_bias", "the keys of logit_bias must be token ids") from None
        given = {name: getattr(self, name) for name in Controls.__annotations__.keys() - {"max_tokens"}}
        return cast(Controls, {**given, "max_tokens": max_tokens, "logit_bias": logit_bias})
