"""How `--help` lists flags: in groups, with the common ones first."""

from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

_FIRST = ("--target", "--drafter", "--context", "--device")  # these join a command's own flags, ahead of them
_PANELS = (None, "Reply", "Access", "Model", "Drafts", "Memory and devices", "Prefix cache")  # and then the rest


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _arranged(super().get_params(ctx))


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _arranged(super().get_params(ctx))


def _arranged(parameters: list[Any]) -> list[Any]:
    for option in parameters:
        if isinstance(option, TyperOption) and option.is_flag:
            option.metavar = ""  # or a switch would seem to take a <bool>
        if option.opts[0] in _FIRST:
            option.rich_help_panel = None
    return sorted(parameters, key=lambda each: (_place(each.rich_help_panel, _PANELS), _place(each.opts[0], _FIRST)))


def _place(item: str | None, order: tuple[str | None, ...]) -> int:
    return order.index(item) if item in order else len(order)
