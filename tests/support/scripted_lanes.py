"""A round loop with no model, for testing what stands around it. It has the target's tokenizer, if any."""

import threading
import time
from collections.abc import Callable, Iterator
from itertools import cycle

from lanewise.core.errors import ModelError
from lanewise.core.lanes.request import Finish, Request, Update
from lanewise.core.lanes.summary import Summary
from lanewise.core.options import Options
from lanewise.core.text.reply import ReplyText
from lanewise.core.text.tokenizer import load_tokenizer

CONTEXT = 4096
BREAKS_THE_LOOP, FAILS_ALONE, NEVER_SPEAKS = 666, 667, 668  # seeds


class ScriptedLanes:
    """Every reply repeats its prompt, a token a round, until `max_tokens` or a stop string. There is no other end."""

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
            from lanewise.core.weights.source import open_checkpoint

            self.tokenizer = load_tokenizer(open_checkpoint(options.target))
        vocab = len(self.tokenizer.pieces) if self.tokenizer else 100
        self.summary = Summary("script", "none", "cpu", vocab, CONTEXT, options.parallel, (), 0, 0, 0, 0, CONTEXT)
        self.streams: dict[int, Iterator[Update | None]] = {}
        self.requests: list[Request] = []
        self.threads = {threading.current_thread()}
        self.widest_round = 0

    @property
    def busy(self) -> bool:
        return bool(self.streams)

    def submit(self, stream_id: int, request: Request) -> None:
        self.requests.append(request)
        self.streams[stream_id] = self._reply(stream_id, request)

    def cancel(self, stream_id: int) -> None:
        self.streams.pop(stream_id, None)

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
        text = ReplyText(self.tokenizer, request.stop)
        for count, token in enumerate(cycle(request.prompt), start=1):
            update = Update(stream_id, [token], [-0.5], text=text.push(token))
            if request.top_logprobs:
                update.top_logprobs = [[(token, -0.5), (0, -float("inf"))][: request.top_logprobs]]
            if text.stopped or count == request.max_tokens:
                update.text += text.flush()
                update.finish = Finish("stop" if text.stopped else "length", rounds=count, drafted=3, accepted=2)
            yield update


def scripted_host(target: str | None = None):
    """A host on a thread, and the script that it runs."""
    from lanewise.core.lanes.thread_host import ThreadHost

    made = []

    def assemble(options: Options, report: Callable[[str], None]) -> ScriptedLanes:
        made.append(ScriptedLanes(options, report))
        return made[0]

    return ThreadHost(assemble, Options(target, None if target else "script")), made[0]


def eventually(condition: Callable[[], object], seconds: float = 20) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
