"""The errors that users meet. Each message is one line that names its cause."""

import signal
from contextvars import ContextVar
from threading import Event


class LanewiseError(Exception):
    """Base of every error that Lanewise raises on purpose."""


class ModelError(LanewiseError):
    """A model is missing, damaged or not supported."""


class SetupError(LanewiseError):
    """The options cannot be honoured on this machine."""


class GenerationError(LanewiseError):
    """A request was accepted, but could not be finished."""


class RequestError(LanewiseError, ValueError):
    """A request is wrong in one field."""

    def __init__(self, field: str, message: str, code: str | None = None) -> None:
        super().__init__(field, message, code)
        self.field = field
        self.message = message
        self.code = code

    def __str__(self) -> str:
        return self.message


def printable(text: str) -> str:
    """The text as one line, with an escape for each character that is not printable."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def described(error: BaseException) -> str:
    """An unexpected error as one line, with its type."""
    return " ".join(f"{type(error).__name__}: {error}".split())


def exit_cause(code: int) -> str | None:
    """How a process ended, from its return code: a signal's name, or its status."""
    return signal.strsignal(-code) if code < 0 else f"exit status {code}"


def too_long(field: str, tokens: int | str, limit: int) -> RequestError:
    """Agents look for these very words before they compact a conversation."""
    message = f"prompt is too long: {tokens} tokens > {limit} maximum context length"
    return RequestError(field, message, "context_length_exceeded")


class OutOfMemory(GenerationError):
    """An allocation failed although it was planned for. Unlike other failures of a device, this leaves it usable."""


class allocating:  # a generator would take microseconds of every token
    """Raises `OutOfMemory` for the errors of Python, of torch on a GPU, and of torch on the host."""

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        on_gpu = type(error).__name__ == "OutOfMemoryError"  # by name, so that this module needs no torch
        if error and (on_gpu or isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)):
            raise OutOfMemory("the server ran out of memory while working on this request") from error


class Abandoned(LanewiseError):
    """Nobody waits for the model any more."""


abandoned: ContextVar[Event | None] = ContextVar("abandoned", default=None)  # of the loading on this thread


def stop_if_abandoned() -> None:
    """Ends a loading that its caller has given up. The long loops of a start call this at each step."""
    if (event := abandoned.get()) and event.is_set():
        raise Abandoned("loading was given up")
