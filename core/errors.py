"""The errors that users meet. Each message is one line that names its cause."""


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


def too_long(field: str, tokens: int | str, limit: int) -> RequestError:
    """Agents look for these very words before they compact a conversation."""
    message = f"prompt is too long: {tokens} tokens > {limit} maximum context length"
    return RequestError(field, message, "context_length_exceeded")
