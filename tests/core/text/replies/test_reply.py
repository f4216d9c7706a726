from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from lanewise.core.text.replies.reply import ReplyText
from tests.support.chat_forms import tokenizer_for
from tests.support.work import steps


def sent(pieces, stops=(), **others):
    """What each token releases, then the flush; and whether a stop ended it. A `str` is a hidden token's name."""
    shown = [b"" if isinstance(piece, str) else piece for piece in pieces]
    reply, texts = ReplyText(SimpleNamespace(piece=shown.__getitem__, spelling=pieces.__getitem__), stops, **others), []
    for token in range(len(pieces)):
        texts.append(reply.push(token))
        if reply.stopped:
            break
    return [*texts, reply.flush()], bool(reply.stopped)


def test_a_character_over_three_tokens_goes_out_whole():
    assert sent([b"a\xe6", b"\x97", b"\xa5b"]) == (["a", "", "日b", ""], False)


def test_invalid_and_unfinished_bytes_become_replacement_characters():
    assert sent([b"a", b"\xff", b"b\xe6"]) == (["a", "\ufffd", "b", "\ufffd"], False)


def test_no_part_of_a_stop_string_is_sent():
    assert sent([b"CDE", b"F", b"GH", b"I"], ["DEFG"]) == (["C", "", "", ""], True)


def test_held_text_goes_out_once_it_cannot_be_a_stop():
    assert sent([b"DE", b"D", b"x", b"DEF"], ["DEFG"]) == (["", "DE", "Dx", "", "DEF"], False)


def test_a_model_without_a_tokenizer_has_no_text():
    reply = ReplyText(None, ())
    assert reply.push(5) + reply.flush() == ""


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.text("abé", max_size=4), max_size=12), st.lists(st.text("abé", min_size=1, max_size=6), max_size=3))
def test_the_reply_ends_before_the_first_stop_to_be_completed(pieces, stops):
    whole = "".join(pieces)
    found = [(whole.index(stop) + len(stop), whole.index(stop)) for stop in stops if stop in whole]
    texts, stopped = sent([piece.encode() for piece in pieces], stops)
    assert ("".join(texts), stopped) == (whole[: min(found)[1]] if found else whole, bool(found))


def test_a_stop_may_be_spelt_by_a_control_token_or_around_one():
    tokenizer = tokenizer_for("tagged")
    for stop, text in [
        ("<|im_start|>", "Hi\n"),
        ("\n<|im_start|>user", "Hi"),
        ("<|im_", "Hi\n"),
        ("\nuser", "Hi"),
        ("start", "Hi\nuser: more"),
    ]:
        reply = ReplyText(tokenizer, [stop])
        assert "".join(map(reply.push, tokenizer.encode("Hi\n<|im_start|>user: more"))) + reply.flush() == text
        assert reply.stopped == (None if stop == "start" else stop)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    st.lists(st.text("ab", max_size=3) | st.text("ab", min_size=1, max_size=3).map(str.encode), max_size=10),
    st.lists(st.text("ab", min_size=1, max_size=5), max_size=2),
)
def test_a_stop_is_found_with_or_without_the_names_of_hidden_tokens_but_starts_within_none(pieces, stops):
    spelt = [  # each character, whether it is shown, and whether a stop may start at it
        (character, isinstance(piece, bytes), isinstance(piece, bytes) or not index)
        for piece in pieces
        for index, character in enumerate(piece if isinstance(piece, str) else piece.decode())
    ]
    found = [
        (view[start + len(stop) - 1], view[start])
        for view in (range(len(spelt)), [at for at, (_, shown, _) in enumerate(spelt) if shown])
        for stop in stops
        for start in range(len(view))
        if "".join(spelt[at][0] for at in view[start:]).startswith(stop) and spelt[view[start]][2]
    ]
    before = "".join(character for character, shown, _ in spelt[: min(found)[1] if found else None] if shown)
    texts, stopped = sent(pieces, stops)
    assert ("".join(texts), stopped) == (before, bool(found))


def test_the_callers_stops_wait_for_min_tokens_and_the_models_ends_do_not():
    assert sent([b"x.", b".", b".y"], [".."], min_tokens=2) == (["x", "", ".", ""], True)
    assert sent([b"x.", b"y", b"z"], ["."], min_tokens=1) == (["x", ".y", "z", ""], False)
    assert sent([b"x.", b"y"], ends=["."], min_tokens=2) == (["x", ""], True)


def test_a_long_stop_that_keeps_almost_matching_is_cheap():
    def send():
        texts, _ = sent([b"a"] * 20_000, ["a" * 5_000 + "b" * 5_000_000])
        assert "".join(texts) == "a" * 20_000

    assert steps(send) < 40 * 20_000
