import random
from collections import Counter

from lanewise.cluster.routing import Router
from tests.support.fakes import request

SYSTEM, HEADER = tuple(range(500, 900)), (7, 8)
IDLE = {"a": 8, "b": 8, "c": 8}


def turn(*messages, **fields):
    """A chat's request. Its prompt ends with a token that the next turn's will lack."""
    prompt = (*SYSTEM, *(token for message in messages for token in (*message, *HEADER)))
    return request((*prompt, 9), checkpoints=(len(SYSTEM), len(prompt)), **fields)


def test_conversations_with_one_system_text_spread_out_and_each_stays_where_it_began():
    rng, router = random.Random(0), Router()
    chats = [[(index, 1)] for index in range(12)]
    homes = [router.choose(turn(*chat), IDLE) for chat in chats]
    assert Counter(homes) == {"a": 4, "b": 4, "c": 4}
    for _ in range(200):
        index = rng.randrange(len(chats))
        chats[index].append(rng.choices(range(100), k=rng.randint(1, 30)))
        assert router.choose(turn(*chats[index]), {name: rng.randint(1, 8) for name in IDLE}) == homes[index]


def test_a_conversation_is_found_though_its_old_reasoning_was_dropped():
    router = Router()
    home = router.choose(turn((1,)), IDLE)
    router.choose(turn((1,), (2, 2, 2, 3)), IDLE)
    assert router.choose(turn((1,), (3,), (4,)), IDLE) == home


def test_raw_text_that_grows_stays_even_if_its_last_token_changes():
    router = Router()
    home = router.choose(request((1, 2, 3)), IDLE)
    assert router.choose(request((1, 2, 4, 5)), IDLE) == home
    assert router.choose(request((1, 3, 4, 5)), IDLE) != home


def test_an_expected_prompt_goes_home_even_if_that_is_full():
    router = Router()
    assert router.choose(request((1, 2, 3)), {"a": 1, "b": 0}) == "a"
    assert router.choose(request((1, 2, 3, 4), expected=True), {"a": 0, "b": 8}) == "a"


def test_a_full_home_is_left_only_for_a_free_stream_and_the_conversation_then_stays_there():
    router = Router()
    assert router.choose(turn((1,)), {"a": 2, "b": 1}) == "a"
    assert router.choose(turn((1,), (2,)), {"a": -3, "b": 0}) == "a"
    assert router.choose(turn((1,), (2,), (3,)), {"a": 0, "b": 1}) == "b"
    assert router.choose(turn((1,), (2,), (3,), (4,)), {"a": 2, "b": 1}) == "b"


def test_a_replica_that_is_down_or_has_lost_its_cache_attracts_nothing():
    router = Router()
    router.choose(turn((1,)), {"a": 1})
    assert router.choose(turn((1,)), {"b": 1}) == "b"
    router.forget("b")
    assert router.choose(turn((1,), (2,)), {"a": 2, "b": 1}) == "a"


def test_the_oldest_turns_are_forgotten_and_uncached_ones_never_noted():
    router = Router(remembered=2)
    for first in (1, 2, 3):
        router.choose(turn((first,)), {"a": 1})
    router.choose(turn((4,), cache=False), {"a": 1})
    assert [router.choose(turn((first,)), {"a": 1, "b": 2}) for first in (3, 2, 4, 1)] == ["a", "a", "b", "b"]
