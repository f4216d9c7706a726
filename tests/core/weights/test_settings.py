import pytest

from lanewise.core.weights.settings import Settings, refusal
from tests.support.files import refused


def test_a_default_stands_in_for_an_absent_key_or_a_null():
    settings = Settings("toy", {"toy.null": None, "toy.size": 3}, "toy.")
    assert [settings.integer(key, 7) for key in ("absent", "null", "size")] == [7, 7, 3]
    with refused("toy: the setting toy.null is missing"):
        settings.integer("null")


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *[("integer", value) for value in (0, -1, 2**31, 2.0, True, "2", [2])],
        *[("number", value) for value in (0, float("nan"), float("inf"), 10**400, "1")],
        ("text", 1),
        ("flag", 1),
        ("section", []),
    ],
    ids=lambda value: str(value)[:8],
)
def test_a_value_of_the_wrong_type_or_range_is_refused_by_its_key(kind, value):
    with refused("the setting size must be"):
        getattr(Settings("toy", {"size": value}), kind)("size")


def test_a_refusal_is_one_short_line_whatever_it_quotes():
    message = str(refusal("toy", "the tensor " + "\x1b[2J\n" * 10_000 + " is odd"))
    assert message.isprintable()
    assert message.endswith(" is odd")
    assert len(message) < 1000
