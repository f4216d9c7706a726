"""Chooses a round's rows: the policy, with no say in their bits."""

from collections.abc import Callable, Mapping, Sequence

from lanewise.core.lanes.drafts import Drafter, Node, merge, walk
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.state.limits import Limits


class Planner:
    def __init__(
        self, limits: Limits, mixed_rows: int, drafters: Sequence[Drafter], cost: Callable[[int], float]
    ) -> None:
        """`cost` prices a round by its rows, in any unit."""
        self._limits, self._mixed_rows, self._drafters, self._cost = limits, mixed_rows, drafters, cost

    def plan(self, streams: Sequence[Stream]) -> dict[Stream, Window]:
        """A row for every decoding stream, the drafts that pay, and a share of the oldest prompts."""
        decoding = [stream for stream in streams if stream.decoding]
        forests = self._propose(decoding)
        chosen = self._choose(forests, len(decoding))
        windows = {stream: _window(stream, forests.get(stream, []), chosen) for stream in decoding}

        rows = self._mixed_rows if decoding else self._limits.rows
        scored = self._limits.outputs - len(streams) - len(chosen)
        for stream in streams:
            share = min(rows, scored) if stream.request.score else rows
            if not stream.decoding and share:
                window = windows[stream] = stream.chunk(share)
                rows -= window.certain
                scored -= window.certain if stream.request.score else 0
        return windows

    def _propose(self, streams: Sequence[Stream]) -> dict[Stream, list[Node]]:
        """Each stream's drafts from all drafters, as one forest. The reply's last token needs no row."""
        depths = {stream: min(self._limits.depth, stream.room - 1) for stream in streams if stream.drafting}
        depths = {stream: depth for stream, depth in depths.items() if depth > 0}
        proposals = [drafter.propose(depths) for drafter in self._drafters]
        return {
            stream: merge((node for proposal in proposals for node in proposal.get(stream, ())), depth)
            for stream, depth in depths.items()
        }

    def _choose(self, forests: Mapping[Stream, list[Node]], rows: int) -> set[Node]:
        """Take drafts likeliest first, as far as gives the most expected tokens for the cost, which rises in steps."""
        nodes = [node for forest in forests.values() for node, _ in walk(forest)]
        if not nodes:
            return set()
        nodes.sort(key=lambda node: -node.chance)  # stable, so a parent stays ahead of a child with its chance
        tokens = float(rows)
        best, best_rate = 0, tokens / self._cost(rows)
        for count, node in enumerate(nodes[: self._limits.drafts], 1):
            tokens += node.chance
            if (rate := tokens / self._cost(rows + count)) > best_rate:
                best, best_rate = count, rate
        return set(nodes[:best])


def _window(stream: Stream, forest: list[Node], chosen: set[Node]) -> Window:
    tokens, parents = [stream.tokens[-1]], []
    rows: dict[Node | None, int] = {None: 0}
    for node, parent in walk(forest):
        if node in chosen and parent in rows:
            rows[node] = len(tokens)
            tokens.append(node.token)
            parents.append(rows[parent])
    return Window(stream.seat, tokens, parents, outputs=len(tokens))
