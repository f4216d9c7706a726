"""A progress bar for work on many items."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


def with_progress(items: Iterable[T], total: int, doing: str, shown: bool | None = None) -> Iterable[T]:
    """The items, counted on stderr as they come. By default, only if that is a terminal or a notebook."""
    if shown is False:
        return items
    console = Console(stderr=True)
    return track(items, doing, total, console=console) if shown or console.is_terminal or console.is_jupyter else items
