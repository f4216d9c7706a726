import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from lanewise.core.text.segments import Segments
from tests.support.chat_models import chat_backend

ADDED = {
    "plain": [],
    "stripping": [AddedToken("<b>", lstrip=True, special=True), AddedToken("<c>", rstrip=True, special=True)],
    "overlapping": [AddedToken(text, normalized=False) for text in ("<b>", "x<b", "<c>", "<c><a>")],
    "whole words": [AddedToken("<b>", single_word=True, special=True)],
    "normalised": [AddedToken("<b>", normalized=True)],
}
SCRAPS = ["<a>", "<b>", "<c>", "<a", "x", " ", "  ", "\n", "the", "e", "\u0301", "中"]


@pytest.mark.parametrize("added", ADDED)
@pytest.mark.parametrize("prefix_space", [False, True])
def test_segments_have_the_very_ids_of_the_whole_text_from_any_thread(added, prefix_space):
    backend, rng = chat_backend(["<a>"], []), random.Random(0)
    backend.add_tokens(ADDED[added])
    if prefix_space:
        backend.pre_tokenizer = pre_tokenizers.Metaspace("Ġ", prepend_scheme="first")
    texts = ["".join(rng.choices(SCRAPS, k=rng.randrange(12))) for _ in range(300)]
    with ThreadPoolExecutor(4) as pool:
        encoded = list(pool.map(Segments(backend, "<a><b><c>", capacity=20_000).encode, texts))
    assert encoded == [backend.encode(text).ids for text in texts]


def test_only_new_turns_are_tokenised_and_the_oldest_are_forgotten():
    backend = mock.Mock(Tokenizer, wraps=chat_backend(["<a>"], []))
    segments = Segments(backend, "<a>", capacity=4000)

    def tokenised(*turns):
        backend.encode_batch_fast.reset_mock()
        segments.encode("".join("<a>" + turn * 1000 for turn in turns))
        return sorted(text[-1] for call in backend.encode_batch_fast.call_args_list for text in call.args[0] if text)

    assert [tokenised(*turns) for turns in ("x", "xy", "xy", "vw", "x")] == [["x"], ["y"], [], ["v", "w"], ["x"]]


def test_a_long_conversation_takes_the_shared_threads_a_little_at_a_time():
    plain = chat_backend(["<a>"], [])
    backend, text = mock.Mock(Tokenizer, wraps=plain), "".join(f"<a>{n}" + " the" * 10_000 for n in range(10))
    assert Segments(backend, "<a>").encode(text) == plain.encode(text).ids
    assert max(sum(map(len, call.args[0])) for call in backend.encode_batch_fast.call_args_list) < len(text) / 3
