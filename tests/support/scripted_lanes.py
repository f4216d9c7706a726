"""A round loop with no model, for testing what stands around it. It has the target's tokenizer, if any."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, takewhile

from lanewise.core.errors import ModelError
from lanewise.core.lanes.guide import Guide
from lanewise.core.messages.request import Finish, Request, Update
from lanewise.core.messages.stats import Lane, Stats
from lanewise.core.messages.summary import Summary
from lanewise.core.options import Options
from lanewise.core.text.replies.reply import ReplyText
from lanewise.core.text.tokenizer import Tokenizer

CONTEXT = 4096
BREAKS_THE_LOOP, FAILS_ALONE, NEVER_SPEAKS = 666, 667, 668  # seeds


class ScriptedLanes:
    """A token a round. A reply is the next that it was told to `say`, or else repeats its prompt until it is stopped.

    Each prompt counts as cached as far as it agrees with a recent one. A script must keep to its request's grammar.
    """

    def __init__(self, options: Options, report: Callable[[str], None]) -> None:
        report("Loading the script")
        if options.synthetic == "missing":
            raise ModelError("missing: no such model")
        if options.synthetic == "buggy":
            raise KeyError("blk.0")
        if options.synthetic == "slow":
            time.sleep(60)
        self.tokenizer = None
        if options.target:
            from lanewise.core.family import tokenizer_of
            from lanewise.core.weights.source import open_checkpoint

            self.tokenizer = tokenizer_of(open_checkpoint(options.target))
        vocab = len(self.tokenizer.pieces) if self.tokenizer else 100
        self.summary = Summary("script", "none", "cpu", vocab, CONTEXT, options.parallel or 8, (), 0, 0, 0, 0, CONTEXT)
        self.streams: dict[int, Iterator[Update | None]] = {}
        self.requests: list[Request] = []
        self.threads = {threading.current_thread()}
        self.widest_round = 0
        self.replies: deque[Sequence[int]] = deque()
        self.cached: deque[tuple[int, ...]] = deque(maxlen=4)

    def adopt(self, tokenizer: Tokenizer, context: int) -> None:
        """Take a tokenizer that has no files."""
        self.tokenizer = tokenizer
        self.summary = replace(self.summary, vocab=len(tokenizer.pieces), context=context, cache_tokens=context)

    def say(self, *replies: str | Sequence[int]) -> None:
        """Script the next replies. Each is followed by the end of the turn."""
        (end,) = self.tokenizer.encode_quoted(self.tokenizer.named_tokens["eos_token"])
        self.replies = deque([*(self.tokenizer.encode_fragment(r) if isinstance(r, str) else r), end] for r in replies)

    @property
    def prompt(self) -> str:
        """The latest, as text."""
        return self.tokenizer.decode(self.requests[-1].prompt)

    @property
    def busy(self) -> bool:
        return bool(self.streams)

    def submit(self, stream_id: int, request: Request) -> None:
        self.requests.append(request)
        self.streams[stream_id] = self._reply(stream_id, request)

    def cancel(self, stream_id: int) -> None:
        self.streams.pop(stream_id, None)

    def close(self) -> None:
        self.streams.clear()

    def stats(self) -> Stats:
        return Stats(tuple(Lane(stream_id, 1, 0, 1, 0, 0) for stream_id in self.streams))

    def advance(self) -> list[Update]:
        time.sleep(0.001)
        self.threads.add(threading.current_thread())
        self.widest_round = max(self.widest_round, len(self.streams))
        updates = [update for stream in self.streams.values() if (update := next(stream))]
        for update in updates:
            if update.finish or update.error:
                self.cancel(update.stream_id)
        return updates

    def _reply(self, stream_id: int, request: Request) -> Iterator[Update | None]:
        if request.sampling.seed == BREAKS_THE_LOOP:
            raise RuntimeError("the device\nfell over")
        if request.sampling.seed == FAILS_ALONE:
            yield Update(stream_id, error="the logits are not finite")
        while request.sampling.seed == NEVER_SPEAKS:
            yield None
        cached = self._resume(request)
        room = request.max_length(self.summary.context) - len(request.prompt)
        yield Update(stream_id, cached_tokens=cached, finish=None if room else Finish("length", 0, 0, 0, cached))

        script = self.replies.popleft() if self.replies else None
        text, guide = ReplyText(self.tokenizer, request.stop, request.ends), Guide(request, self.tokenizer)
        for count, token in enumerate(script or cycle(request.prompt), start=1):
            if script:
                if not guide.allows(token):
                    yield Update(stream_id, error=f"token {count} of the script is not allowed")
                guide.push(token)
            ended = script is not None and count == len(script)
            update = Update(stream_id, [token], [-0.5], text="" if ended else text.push(token))
            if request.top_logprobs:
                update.top_logprobs = [[(token, -0.5), (0, -float("inf"))][: request.top_logprobs]]
            if ended or text.stopped or count == room:
                update.text += text.flush()
                reason = "stop" if ended or text.stopped else "length"
                update.finish = Finish(reason, count, 3, 2, cached, guide.reasoning_tokens, text.stopped)
            if count > len(request.given):
                yield update

    def _resume(self, request: Request) -> int:
        if not request.cache:
            return 0
        agreements = (takewhile(bool, map(int.__eq__, request.prompt[:-1], known)) for known in self.cached)
        shared = max(map(sum, agreements), default=0)
        self.cached.append(request.prompt)
        return shared


def scripted_client(target: str | Tokenizer | None = None, context: int = CONTEXT):
    """A client on a thread, and the script that it runs."""
    from lanewise.core.client.thread_client import ThreadClient

    made = []

    def assemble(options: Options, report: Callable[[str], None]) -> ScriptedLanes:
        made.append(ScriptedLanes(options, report))
        if isinstance(target, Tokenizer):
            made[0].adopt(target, context)
        return made[0]

    return ThreadClient(assemble, Options(target) if isinstance(target, str) else Options(None, "script")), made[0]


def eventually(condition: Callable[[], object], seconds: float = 20) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
