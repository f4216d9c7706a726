"""A model's settings, read with their types checked: a file can hold anything."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lanewise.core.errors import ModelError, printable

_LONGEST_CAUSE = 400
_LARGEST_FLOAT32 = 3.4e38


def refusal(subject: object, cause: str) -> ModelError:
    """An error of one printable line, even where the cause quotes a damaged file."""
    if len(cause) > _LONGEST_CAUSE:
        cause = f"{cause[: _LONGEST_CAUSE // 2]}...{cause[-_LONGEST_CAUSE // 2 :]}"
    return ModelError(printable(f"{subject}: {cause}"))


@dataclass(frozen=True)
class Settings:
    """A key without a default is required. A null counts as absent."""

    model: str
    values: Mapping[str, Any]
    prefix: str = ""
    asked: set[str] = field(default_factory=set, compare=False)  # the keys read so far, in any section

    def get(self, key: str) -> Any:
        self.asked.add(self.prefix + key)
        return self.values.get(self.prefix + key)

    def integer(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        expected = f"a whole number of at least {least}"
        return int(self._checked(key, default, expected, lambda value: type(value) is int and least <= value < 2**31))

    def number(self, key: str, default: float | None = None) -> float:
        def fits(value: Any) -> bool:
            return type(value) in (int, float) and 0 < value < _LARGEST_FLOAT32

        return float(self._checked(key, default, "a positive number", fits))

    def number_or(self, key: str, unset: float) -> float:
        """The same, where files write 0 for a number that is not set."""
        return unset if self.get(key) in (None, 0) else self.number(key)

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._checked(key, default, "a string", lambda value: isinstance(value, str)))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self._checked(key, default, "true or false", lambda value: isinstance(value, bool)))

    def integers(self, key: str) -> list[int]:
        def fits(value: Any) -> bool:
            return isinstance(value, list) and all(type(item) is int for item in value)

        return list(self._checked(key, None, "a list of whole numbers", fits))

    def numbers(self, key: str, default: list[float], above: float) -> list[float]:
        """As many as the default has."""

        def fits(value: Any) -> bool:
            sized = isinstance(value, list) and len(value) == len(default)
            return sized and all(type(item) in (int, float) and above < item < _LARGEST_FLOAT32 for item in value)

        return list(self._checked(key, default, f"a list of {len(default)} numbers above {above}", fits))

    def choices(self, key: str, length: int, *allowed: object) -> list[Any]:
        """A list of `length` items, each one of those allowed."""

        def fits(value: Any) -> bool:
            return isinstance(value, list) and len(value) == length and all(item in allowed for item in value)

        return list(self._checked(key, None, f"a list of {length}, each {' or '.join(map(repr, allowed))}", fits))

    def section(self, key: str) -> "Settings":
        """A nested JSON object; empty if absent."""
        values = self._checked(key, {}, "an object", lambda value: isinstance(value, dict))
        return Settings(self.model, values, asked=self.asked)

    def expect(self, key: str, *supported: object, feature: str) -> None:
        """Refuse the model if it sets `key` to anything else."""
        value = self.get(key)
        if value is not None and value not in supported:
            raise self.error(f"{feature} is not supported ({self.prefix}{key} is {reprlib.repr(value)})")

    def expect_near(self, key: str, *supported: float, feature: str) -> None:
        """The same for a number, which a file may have rounded."""
        value = self.get(key)
        if not (type(value) in (int, float) and any(0.999 * own <= value <= 1.001 * own for own in supported)):
            self.expect(key, feature=feature)

    def error(self, cause: str) -> ModelError:
        return refusal(self.model, cause)

    def _checked(self, key: str, default: object, expected: str, fits: Callable[[Any], bool]) -> Any:
        value = self.get(key)
        if value is None:
            if default is None:
                raise self.error(f"the setting {self.prefix}{key} is missing")
            return default
        if not fits(value):
            raise self.error(f"the setting {self.prefix}{key} must be {expected}, not {reprlib.repr(value)}")
        return value
