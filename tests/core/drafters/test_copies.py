from lanewise.core.drafters.copies import CopyDrafter
from lanewise.core.lanes.drafts import Prices, walk
from lanewise.core.memory.pool import Allocation


class Context:
    """Stands in for a stream whose last token is pending."""

    def __init__(self, tokens):
        self.tokens, self.allocation, self._drafter = list(tokens), Allocation(0, 0), CopyDrafter()
        self._drafter.open(self)

    def drafts(self, *more, depth=4):
        self.tokens += more
        self.allocation.length = len(self.tokens) - 1
        self._drafter.absorb({self: None}, {})
        return [node for node, _ in walk(self._drafter.propose({self: depth}, Prices(1, 1))[self])]


def tokens_of(nodes):
    return [node.token for node in nodes]


def test_what_followed_the_last_tokens_is_proposed():
    assert tokens_of(Context([*range(20), 5, 6, 7, 8]).drafts()) == [9, 10, 11, 12]


def test_too_short_a_match_proposes_nothing():
    assert Context([*range(20), 99, 6, 7, 8]).drafts() == []
    assert Context([1]).drafts() == []


def test_a_repeating_pattern_is_continued_past_the_end():
    assert tokens_of(Context([1, 2] * 4).drafts(depth=5)) == [1, 2, 1, 2, 1]


def test_a_copy_under_way_outweighs_a_later_and_shorter_match():
    context = Context([*range(30), 90, 10, 11, 12, 13, 91, *range(9)])
    assert tokens_of(context.drafts()) == [9, 10, 11, 12]
    assert tokens_of(context.drafts(9, 10, 11, 12, 13)) == [14, 15, 16, 17]


def test_copies_that_keep_failing_lose_their_chance():
    context = Context([1, 2, 3, 4, 0, 1, 2, 3, 4])
    chances = [context.drafts()[0].chance, *(context.drafts(token, 1, 2, 3, 4)[0].chance for token in range(10, 30))]
    assert chances == sorted(chances, reverse=True)
    assert chances[-1] < 0.05
