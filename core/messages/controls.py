"""What a caller can set about one reply, under the names that Python, the commands and HTTP share."""

import contextlib
import hashlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypedDict

from lanewise.core.errors import RequestError
from lanewise.core.messages.request import Request, Sampling

# For a model whose files advise nothing, unless the caller chooses a temperature. Unfiltered at 1, small models ramble.
FALLBACK_SAMPLING = {"temperature": 0.15, "top_k": 40, "min_p": 0.1}
REASONING_SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}  # any colder, and long reasoning goes in circles

_MINUS_ONE = {"seed": None, "top_k": 0, "max_tokens": None}  # what -1 stands for, as in other servers


class Controls(TypedDict, total=False):
    """The settings of one reply. One that is absent or None has its default."""

    max_tokens: int | None
    min_tokens: int | None
    stop_token_ids: Sequence[int] | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    draft: bool
    cache: bool
    cache_salt: str | None
    seed: int | None
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None


def make_request(
    prompt: tuple[int, ...],
    controls: Controls,
    defaults: Mapping[str, Any] = {},
    owner: str = "",
    reasons: bool = False,
    suppressed_ids: Iterable[int] = (),
) -> Request:
    """The request for a prompt under these controls. `owner` stands for the caller's API key.

    A control that is absent or None has the model's default, or else its neutral value; the seed a random one.
    `reasons` says whether the model can reason. A suppressed token has the lowest bias, unless it is given another.
    """
    if unknown := controls.keys() - Controls.__annotations__.keys():
        raise TypeError(f"unknown control {min(unknown)!r}; the controls are {', '.join(Controls.__annotations__)}")
    given = _sound(defaults)
    if controls.get("temperature") is None and not given.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        given |= REASONING_SAMPLING if reasons else FALLBACK_SAMPLING
    for name, value in controls.items():
        if value is not None:
            given[name] = _MINUS_ONE.get(name, value) if type(value) is int and value == -1 else value
    if given.get("seed") is None:
        given["seed"] = secrets.randbits(32)  # small enough to survive any JSON library
    given["namespace"] = namespace_of(owner, given.pop("cache_salt", None))
    if not isinstance(ids := given.get("stop_token_ids", ()), Sequence):
        raise RequestError("stop_token_ids", "stop_token_ids must be a list of token ids")
    given["stop_token_ids"] = tuple(ids)
    if not isinstance(bias := given.get("logit_bias", {}), Mapping):
        raise RequestError("logit_bias", "logit_bias must map token ids to numbers")
    given["logit_bias"] = dict.fromkeys(suppressed_ids, -100.0) | dict(bias)
    stop = given.get("stop", ())
    given["stop"] = tuple(stop) if isinstance(stop, Sequence) and not isinstance(stop, str) else (stop,)
    sampling = {field.name: given.pop(field.name) for field in fields(Sampling) if field.name in given}
    return Request(prompt, Sampling(**sampling), **given)


def namespace_of(owner: str, salt: object) -> bytes:
    """The digest of an API key and a salt, so that neither reaches a replica or a file's name as it is."""
    if not isinstance(salt := "" if salt is None else salt, str):
        raise RequestError("cache_salt", "cache_salt must be a string")
    return hashlib.sha256(ascii((owner, salt)).encode()).digest() if owner or salt else b""


def _sound(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Of what a model's files advise, that which a request could ask for. One bad value must not fail every request."""
    sound = {}
    for name, value in defaults.items():
        with contextlib.suppress(RequestError):
            Sampling(0, **{name: value}).check(vocab=0)
            sound[name] = value
    return sound
