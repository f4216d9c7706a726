"""Renders a model's chat template in another process, under limits on time and memory."""

import pickle
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from lanewise.core.errors import RequestError
from lanewise.core.text.capped import Overrun, run_capped
from lanewise.core.text.prompts.sandbox import rendered

_SECONDS, _MOST_SECONDS, _BYTES_A_SECOND = 1.5, 8.0, 1 << 17  # a long conversation gets longer
_OWN_TEXT, _GROWTH = 1 << 22, 16  # characters that a template may write, and may add for each byte that it is given
_PATIENCE = 2  # attempts that may be stopped

_stops = Counter[str]()  # by the template's source


class Stopped(RequestError):
    """A template ran past its limits."""


def render(source: str, variables: Mapping[str, Any]) -> str:
    try:
        job = pickle.dumps((source, clock() | dict(variables)))
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
        raise RequestError("messages", f"a chat template takes plain data only: {error!s:.200}") from None
    seconds = round(min(_SECONDS + len(job) / _BYTES_A_SECOND, _MOST_SECONDS), 1)
    try:
        return run_capped(rendered, job, _OWN_TEXT + _GROWTH * len(job), seconds=seconds)
    except (Overrun, OverflowError) as error:
        raise Stopped("messages", f"the model's chat template was stopped: {error}") from None
    except ValueError as error:
        raise RequestError("messages", f"the model's chat template refused these messages: {error!s:.300}") from None


def attempt(source: str, variables: Mapping[str, Any]) -> str:
    """A trial rendering: empty if the template refuses. One that keeps being stopped is tried no more."""
    try:
        return render(source, variables) if _stops[source] < _PATIENCE else ""
    except RequestError as error:
        _stops[source] += isinstance(error, Stopped)
        return ""


def clock() -> dict[str, Any]:
    """The variables that tell a template the time, which stands still for all renderings that share them."""
    now = datetime.now()
    return {"strftime_now": now.strftime, "datetime": now.strftime("%b %d %Y")}
