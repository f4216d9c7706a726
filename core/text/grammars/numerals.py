"""JSON's numbers within bounds, as lexemes. Bounds are compared digit by digit, so they are exact at any size."""

from dataclasses import dataclass
from decimal import Decimal

from lanewise.core.text.grammars.lark import Rules

_WHOLE = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
_EXPONENT = "[+-]?0*([0-9]{1,2}|[12][0-9]{2}|30[0-7])"  # that a double holds
_SCIENTIFIC = f"[1-9]{_FRACTION}[eE]"


@dataclass(frozen=True)
class Bound:
    """A minimum or a maximum."""

    value: Decimal
    upper: bool
    exclusive: bool

    def holds(self, number: Decimal) -> bool:
        return not self.exclusive if number == self.value else (number < self.value) == self.upper


def numbers_within(rules: Rules, bounds: list[Bound], *, whole: bool) -> str:
    """The lexeme of the numbers that keep to these bounds.

    Under a bound, a number with an exponent has one digit before its point, as programs print it.
    """
    if not bounds:
        return rules.lexeme(f"/-?{_WHOLE}{'' if whole else f'{_FRACTION}([eE][+-]?[0-9]+)?'}/")
    terms = [f"/-?{_WHOLE}/" if whole else f"/-?({_WHOLE}{_FRACTION}|{_SCIENTIFIC}{_EXPONENT})/"]
    for bound in bounds:
        below = _below(rules, bound.value, equal=bound.upper != bound.exclusive)
        terms.append(below if bound.upper else f"~{below}")
    return rules.all_of(terms)


def _below(rules: Rules, bound: Decimal, *, equal: bool) -> str:
    """Of well-formed numbers, those less than the bound, or `equal` to it."""
    if bound > 0 or (equal and not bound):
        return rules.lexeme("/-.*/", _smaller(rules, bound.copy_abs(), equal=equal))
    return rules.lexeme(f'"-" ~{_smaller(rules, bound.copy_abs(), equal=not equal)}')


def _smaller(rules: Rules, size: Decimal, *, equal: bool) -> str:
    """The same for numbers without a sign."""
    ways = [f"/{_digits_below(size, equal=equal)}/"]
    if size:
        power, digits = size.adjusted(), size.as_tuple().digits
        mantissa = Decimal((0, digits, 1 - len(digits)))
        lower = _digits_below(Decimal(abs(power)), equal=power <= 0)
        exponents = rf"/-.*|\+?0*({lower})/" if power > 0 else f'("-" ~/0*({lower})/)'
        same = rf"{'-' if power < 0 else '[+]?' if power else '[+-]?'}0*{abs(power)}"
        ways += [f"/{_SCIENTIFIC}/ {exponents}", f"/({_digits_below(mantissa, equal=equal)})[eE]{same}/"]
    return rules.lexeme(*ways)


def _digits_below(size: Decimal, *, equal: bool) -> str:
    """A regular expression for the same, of numbers without an exponent too."""
    whole, _, fraction = f"{size:f}".partition(".")
    fraction = fraction.rstrip("0")
    ways = [f"[0-9]{{1,{len(whole) - 1}}}{_FRACTION}"] * (len(whole) > 1)
    for at, digit in enumerate(whole):
        if digit != "0":
            ways.append(f"{whole[:at]}[0-{int(digit) - 1}][0-9]{{{len(whole) - at - 1}}}{_FRACTION}")
    for at, digit in enumerate(fraction):
        if digit != "0":
            ways += [rf"{whole}\.{fraction[:at]}[0-{int(digit) - 1}][0-9]*", _exactly(whole, fraction[:at].rstrip("0"))]
    return "|".join(ways + [_exactly(whole, fraction)] * equal) or "[a&&b]"


def _exactly(whole: str, fraction: str) -> str:
    return rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?"
