"""What a caller can set about one reply, under the names that Python, the commands and HTTP share."""

import contextlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, TypedDict

from lanewise.core.errors import RequestError
from lanewise.core.lanes.request import Request, Sampling


class Controls(TypedDict, total=False):
    max_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    draft: bool
    cache: bool
    seed: int | None
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None


def make_request(prompt: tuple[int, ...], controls: Controls, defaults: Mapping[str, Any] = {}) -> Request:
    """A control that is absent or None has the model's default, or else its neutral value; the seed a random one."""
    if unknown := controls.keys() - Controls.__annotations__.keys():
        raise TypeError(f"unknown control {min(unknown)!r}; the controls are {', '.join(Controls.__annotations__)}")
    given = _sound(defaults)
    given.update((name, value) for name, value in controls.items() if value is not None)
    given.setdefault("seed", secrets.randbits(32))  # small enough to survive any JSON library
    if not isinstance(bias := given.get("logit_bias", {}), Mapping):
        raise RequestError("logit_bias", "logit_bias must map token ids to numbers")
    given["logit_bias"] = dict(bias)
    stop = given.get("stop", ())
    given["stop"] = tuple(stop) if isinstance(stop, Sequence) and not isinstance(stop, str) else (stop,)
    sampling = {field.name: given.pop(field.name) for field in fields(Sampling) if field.name in given}
    return Request(prompt, Sampling(**sampling), **given)


def _sound(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Of what a model's files advise, that which a request could ask for. One bad value must not fail every request."""
    sound = {}
    for name, value in defaults.items():
        with contextlib.suppress(RequestError):
            Sampling(0, **{name: value}).check(vocab=0)
            sound[name] = value
    return sound
