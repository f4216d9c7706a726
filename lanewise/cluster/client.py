"""One client for several replicas. A stream whose replica is lost goes on at another, with the same tokens."""

import asyncio
import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lanewise.cluster.member import Link, Member, Patience
from lanewise.cluster.replica import Card
from lanewise.cluster.routing import Router
from lanewise.core.client.engine_client import EngineClient
from lanewise.core.errors import LanewiseError, SetupError
from lanewise.core.messages.protocol import Cancel, Command, Notice, Report, Submit
from lanewise.core.messages.request import Request, Update
from lanewise.core.messages.stats import Stats, combined
from lanewise.core.messages.summary import Summary
from lanewise.core.options import Options
from lanewise.core.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_MOVES = 2  # so that a request which kills its replica does not go on to kill them all
_NONE_UP = "no replica is up"
_PATIENCE = Patience()


@dataclass
class _Flight:
    request: Request
    member: Member | None = None
    tokens: list[int] = field(default_factory=list)  # that the caller has had
    scored: int = 0  # and the prompt tokens whose scores it has had
    cached_tokens: int | None = None  # as the caller was told
    moves: int = 0


class ClusterClient(EngineClient):
    """Its private state belongs to an event loop on a thread of its own."""

    def __init__(
        self,
        links: Sequence[Link],
        options: Options,
        report: Report = lambda line: None,
        patience: Patience = _PATIENCE,
    ) -> None:
        super().__init__(options, report)
        self._members = [
            Member(f"replica {number}", link, _options_of(number, options), patience)
            for number, link in enumerate(links, start=1)
        ]
        self._router = Router[Member]()
        self._flights: dict[int, _Flight] = {}
        self._cards: dict[Member, Card] = {}
        self._summaries: dict[Member, Summary] = {}
        self._standard: tuple[str, Summary] | None = None  # the fingerprint and summary of the first to be ready
        self._context = 0  # the shortest of the replicas', once all are ready
        self._all_stats: dict[Member, Stats] = {}
        self._past = Stats(loops=0)  # the totals of runs that have ended
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._work, name="lanewise replicas", daemon=True)
        self._thread.start()
        try:
            self.summary = self._loaded.result()
            card = self._cards[self._members[0]]
            if (vocabulary := card.vocabulary) and options.chat_template:
                vocabulary = replace(vocabulary, chat_template=options.chat_template)
            self.tokenizer = Tokenizer(vocabulary, card.markup) if vocabulary else None
        except BaseException:
            self.close()
            raise

    @property
    def outage(self) -> str | None:
        return self.failure or (None if any(member.serving for member in self._members) else _NONE_UP)

    def _send(self, command: Command) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self._obey, command)

    def _join(self) -> None:
        self._thread.join()

    def _work(self) -> None:
        async def attend_all() -> None:
            tasks = [asyncio.create_task(member.attend(self._hear)) for member in self._members]
            await self._closing.wait()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(attend_all())

    def _obey(self, command: Command) -> None:
        match command:
            case Submit(stream_id, request):
                self._flights[stream_id] = _Flight(request)
                self._place(stream_id)
            case Cancel(stream_id):
                if (flight := self._flights.pop(stream_id, None)) and flight.member:
                    flight.member.send(command)
            case None:
                self._closing.set()

    def _place(self, stream_id: int) -> None:
        flight = self._flights[stream_id]
        taken = Counter(other.member for other in self._flights.values())
        free = {m: self._summaries[m].parallel - taken[m] for m in self._members if m.serving}
        if free:
            flight.member = self._router.choose(flight.request, free)
            request = flight.request  # with the server's context, which may be shorter than this replica's
            max_tokens = request.max_length(self._context) - len(request.prompt)
            score_from = request.score_from and request.score_from + flight.scored
            rest = replace(request, max_tokens=max_tokens, given=tuple(flight.tokens), score_from=score_from)
            flight.member.send(Submit(stream_id, rest))
        else:
            self._end(stream_id, _NONE_UP)

    def _end(self, stream_id: int, error: str) -> None:
        del self._flights[stream_id]
        self._receive([Update(stream_id, error=error)])

    def _hear(self, member: Member, notice: Notice | Card) -> None:
        match notice:
            case list():
                self._receive([self._noted(update) for update in notice if update.stream_id in self._flights])
            case Stats():
                self._all_stats[member] = notice
                self._receive(combined([self._past, *self._all_stats.values()]))
            case str():
                self._receive(f"{member.name.capitalize()}: {notice}")
            case Card():
                self._cards[member] = notice
            case Summary():
                self._admit(member, self._cards[member], notice)
            case LanewiseError() if not self._loaded.done():
                self._fail(SetupError(f"{member.name}: {notice}"))
            case LanewiseError():
                self._lose(member, notice)

    def _noted(self, update: Update) -> Update:
        flight = self._flights[update.stream_id]
        flight.tokens += update.tokens
        flight.scored += len(update.prompt_scores)
        if flight.cached_tokens is None:
            flight.cached_tokens = update.cached_tokens
        if update.finish:
            update.finish = replace(update.finish, cached_tokens=flight.cached_tokens or 0)
        if update.finish or update.error:
            del self._flights[update.stream_id]
        return update

    def _admit(self, member: Member, card: Card, summary: Summary) -> None:
        """Only among equals does a reply not depend on where it ran."""
        fingerprint, first = self._standard = self._standard or (card.fingerprint, summary)
        if card.fingerprint != fingerprint:
            raise SetupError(f"its {summary.name} has other weights or settings than another replica's")
        if summary.images != first.images:
            raise SetupError(f"its {summary.name} takes images in another way than another replica's")
        if summary.arithmetic != first.arithmetic:
            raise SetupError(f"it runs {summary.arithmetic}, but another replica runs {first.arithmetic}")
        if summary.context < self._context:
            raise SetupError(f"its memory holds a context of {summary.context}, but the server's is {self._context}")
        self._summaries[member], member.serving = summary, True
        if self._loaded.done():
            self._receive(f"{member.name.capitalize()} is back")
        elif len(self._summaries) == len(self._members):
            streams = sum(each.parallel for each in self._summaries.values())
            tokens = sum(each.cache_tokens for each in self._summaries.values())
            self._context = min(each.context for each in self._summaries.values())
            self._receive(replace(first, context=self._context, parallel=streams, cache_tokens=tokens))

    def _lose(self, member: Member, error: LanewiseError) -> None:
        stranded = [stream_id for stream_id, flight in self._flights.items() if flight.member is member]
        logger.warning("Warning: %s is down, with %d streams open: %s", member.name, len(stranded), error)
        self._router.forget(member)
        self._past = combined([self._past, Stats(totals=self._all_stats.pop(member, Stats()).totals, loops=0)])
        self._receive(combined([self._past, *self._all_stats.values()]))
        for stream_id in stranded:
            flight = self._flights[stream_id]
            flight.moves += 1
            if flight.moves > _MOVES or flight.request.logits:
                self._end(stream_id, f"its replica was lost: {error}")
            else:
                self._place(stream_id)


def _options_of(number: int, options: Options) -> Options:
    """Replicas may share a disk, and a folder of prefixes has one writer."""
    if options.kv_cache_dir is None:
        return options
    return replace(options, kv_cache_dir=str(Path(options.kv_cache_dir, f"replica-{number}")))
