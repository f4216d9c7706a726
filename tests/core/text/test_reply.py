from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from lanewise.core.text.reply import ReplyText
from tests.support.work import steps


def sent(pieces, stops=()):
    """What each token releases, then the flush; and whether a stop string ended it."""
    reply, texts = ReplyText(SimpleNamespace(piece=pieces.__getitem__), stops), []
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


def test_a_long_stop_that_keeps_almost_matching_is_cheap():
    def send():
        texts, _ = sent([b"a"] * 20_000, ["a" * 5_000 + "b" * 5_000_000])
        assert "".join(texts) == "a" * 20_000

    assert steps(send) < 40 * 20_000
