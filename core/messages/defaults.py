"""Server-wide defaults for sampling and reasoning. A request's own settings come before them, and the model's after."""

from dataclasses import replace
from typing import cast

from lanewise.core.errors import RequestError, SetupError
from lanewise.core.messages.controls import Controls, make_request
from lanewise.core.options import SAMPLING_OPTIONS, Options
from lanewise.core.text.chat import Chat


class Defaults:
    """Fills in what a request leaves out, from the server's options."""

    def __init__(self, options: Options) -> None:
        self._thinking, self._effort = options.thinking, options.reasoning_effort
        self._sampling = {name: getattr(options, name) for name in SAMPLING_OPTIONS}
        try:
            make_request((), self.controls({})).sampling.check(vocab=0)
        except RequestError as error:
            raise SetupError(error.message.replace(error.field, "--" + error.field.replace("_", "-"), 1)) from None

    def controls(self, given: Controls) -> Controls:
        unset = {name: value for name, value in self._sampling.items() if given.get(name) is None}
        return cast(Controls, {**given, **unset})

    def chat(self, chat: Chat) -> Chat:
        """The chat with the default for reasoning.

        A request that only turns thinking on still gets the default effort; any other choice is left alone.
        """
        if chat.effort is not None or chat.reasoning_budget is not None or "reasoning_effort" in chat.variables:
            return chat
        switches = chat.thinking, chat.variables.get("enable_thinking"), chat.variables.get("thinking")
        if (thinking := next((switch for switch in switches if switch is not None), None)) is None:
            return replace(chat, thinking=self._thinking, effort=self._effort)
        return replace(chat, effort=self._effort) if thinking and self._effort != "none" else chat
