"""The equalities. A check reaches a trial's replies in another way, and every row must be the plain one."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from lanewise.core.lanes.loop import Lanes
from lanewise.core.messages.request import Request
from lanewise.verify.scripted import ScriptedDrafter
from lanewise.verify.tracing import Trace, difference, rescheduled, scoring, shared_rows, solo
from lanewise.verify.trial import SAMPLINGS, Trial

STREAMS = (1, 2, 8)
_CHOICES = 3
_CHUNK = 23  # rows; a prime, so that chunks start anywhere in a tile or a page

Check = Callable[[Trial], list[Trace]]


@dataclass(frozen=True)
class Result:
    check: str
    sampling: str
    streams: int
    rows: int  # whose logits or scores were compared
    drafted: int  # draft rows that ran
    accepted: int
    cached: int  # prompt tokens that were resumed
    token_hash: str  # of every stream's prompt and reply
    fault: str | None


def verify(lanes: Lanes, tokens: int, unsplit: Mapping[str, Sequence[Trace]] = {}) -> Iterator[Result]:
    """Each check, greedy and seeded, at each number of streams that the lanes have room for.

    `unsplit` are the plain replies of the same model without tensor parallelism, by sampling.
    """
    for sampling, plain in unsplit.items():
        trial = Trial(lanes, [found for found in plain if len(found.sequence) <= lanes.summary.context])
        yield _result("ranks = one device", sampling, trial, _with_all_drafts(trial))
    counts = sorted({min(count, lanes.summary.parallel) for count in STREAMS})
    checks = _CHECKS | (_DRAFTED_CHECKS if lanes.summary.drafters else {})
    if lanes.cache:
        checks["resumed = fresh"] = partial(_resumed, drafted=False)
    if lanes.cache and lanes.summary.drafters:
        checks["resumed = fresh, drafted"] = partial(_resumed, drafted=True)
    for sampling in SAMPLINGS:
        whole = Trial.decode(lanes, sampling, counts[-1], tokens)
        for trial in map(whole.first, counts):
            for name, check in checks.items():
                yield _result(name, sampling, trial, check(trial))
        if lanes.cache:
            alone = _choices_alone(whole)
            yield _result("choices = alone", sampling, alone, _choices(alone))
    if processor := lanes.summary.images:
        trial = Trial.decode_images(lanes, processor, "seeded", tokens)
        for name, check in _image_checks(lanes).items():
            yield _result(f"images: {name}", "seeded", trial, check(trial))


def _image_checks(lanes: Lanes) -> dict[str, Check]:
    checks: dict[str, Check] = {
        "concurrent = solo": _concurrent,
        "paused = unpaused": _paused,
        "prefill = decode": _scored,
    }
    if lanes.summary.drafters:
        checks["drafted = plain"] = _with_all_drafts
    if lanes.cache:
        checks["resumed = fresh"] = partial(_resumed, drafted=bool(lanes.summary.drafters))
        checks["cached = fresh"] = _one_after_another
    return checks


def _result(check: str, sampling: str, trial: Trial, traces: list[Trace]) -> Result:
    pairs = list(zip(traces, trial.plain, strict=True))
    faults = (f"stream {index}: {fault}" for index, pair in enumerate(pairs) if (fault := difference(*pair)))
    finishes = [found.finish for found in traces if found.finish]
    sequences = "\n".join(" ".join(map(str, found.sequence)) for found in traces)
    return Result(
        check,
        sampling,
        streams=len(traces),
        rows=sum(len(shared_rows(got, plain) or got.logprobs) for got, plain in pairs),
        drafted=sum(finish.drafted for finish in finishes),
        accepted=sum(finish.accepted for finish in finishes),
        cached=sum(finish.cached_tokens for finish in finishes),
        token_hash=hashlib.sha256(sequences.encode()).hexdigest()[:12],
        fault=next(faults, None),
    )


def _concurrent(trial: Trial) -> list[Trace]:
    """Streams join a round apart, so that prompts and replies share rounds."""
    return trial.run(rescheduled(trial.lanes), trial.requests, arrivals=range(len(trial.plain)))


def _paused(trial: Trial) -> list[Trace]:
    """Streams lose their state halfway through their replies, and compute it again."""
    return trial.run(rescheduled(trial.lanes), trial.requests, pauses=[len(trial.plain[0].tokens) // 2])


def _scored(trial: Trial) -> list[Trace]:
    requests = [replace(scoring(found.sequence), frames=found.request.frames) for found in trial.plain]
    return trial.run(rescheduled(trial.lanes, rows=_CHUNK), requests)


def _logprobs_scored(trial: Trial) -> list[Trace]:
    """Each reply is scored after its prompt. They join a round apart, in rounds as wide as there are."""
    requests = [
        replace(found.request, prompt=found.sequence, max_tokens=0, score_from=len(found.request.prompt))
        for found in trial.plain
    ]
    return trial.run(rescheduled(trial.lanes), requests, arrivals=range(len(requests)))


def _choices_alone(trial: Trial) -> Trial:
    """Some choices for one of a trial's prompts, each from its seed alone."""
    first = trial.plain[-1]
    others = [first.request.choice(index) for index in range(1, min(_CHOICES, len(trial.plain)))]
    return Trial(trial.lanes, [first, *solo(trial.lanes, others)])


def _choices(trial: Trial) -> list[Trace]:
    """All come at once, and share the first one's prefill."""
    assert trial.lanes.cache
    trial.lanes.cache.clear()
    return trial.run(rescheduled(trial.lanes, cached=True), trial.requests)


def _continued(trial: Trial) -> list[Trace]:
    """Half of each reply becomes prompt, and all are read in rounds as wide as there are."""
    return trial.run(rescheduled(trial.lanes), _second_halves(trial))


def _second_halves(trial: Trial) -> list[Request]:
    requests = []
    for found in trial.plain:
        rest = (len(found.tokens) + 1) // 2
        requests.append(replace(found.request, prompt=found.sequence[:-rest], max_tokens=rest))
    return requests


def _scripted(trial: Trial, branches: bool) -> list[Trace]:
    replies = [found.tokens for found in trial.plain]
    drafter = ScriptedDrafter(replies, trial.lanes.summary.vocab, seed=len(replies), branches=branches)
    return trial.run(rescheduled(trial.lanes, [drafter]), trial.requests)


def _with_all_drafts(trial: Trial) -> list[Trace]:
    scripted = ScriptedDrafter([found.tokens for found in trial.plain], trial.lanes.summary.vocab, 0)
    return trial.run(rescheduled(trial.lanes, [scripted, *trial.lanes.scheduler.drafters]), trial.requests)


def _one_after_another(trial: Trial) -> list[Trace]:
    """Each finds the prefixes of those before it, which may have its very tokens."""
    assert trial.lanes.cache
    trial.lanes.cache.clear()
    return [trial.run(rescheduled(trial.lanes, cached=True), [request])[0] for request in trial.requests]


def _as_served(trial: Trial) -> list[Trace]:
    return trial.run(trial.lanes, [replace(request, cache=False) for request in trial.requests])


def _resumed(trial: Trial, drafted: bool) -> list[Trace]:
    """A first turn gives half of each reply, and a second takes up its state from the cache."""
    assert trial.lanes.cache
    trial.lanes.cache.clear()
    drafters = trial.lanes.scheduler.drafters if drafted else ()
    seconds = _second_halves(trial)
    firsts = [
        replace(request, max_tokens=len(second.prompt) - len(request.prompt))
        for request, second in zip(trial.requests, seconds, strict=True)
    ]
    scripted = [ScriptedDrafter([found.tokens for found in trial.plain], trial.lanes.summary.vocab, 0)] * drafted
    trial.run(rescheduled(trial.lanes, [*scripted, *drafters], cached=True), firsts)
    return trial.run(rescheduled(trial.lanes, drafters, cached=True), seconds)


_CHECKS: dict[str, Check] = {
    "concurrent = solo": _concurrent,
    "paused = unpaused": _paused,
    "prefill = decode, scored": _scored,
    "prefill = decode, continued": _continued,
    "scored = generated": _logprobs_scored,
}
_DRAFTED_CHECKS: dict[str, Check] = {
    "drafted = plain, chains": partial(_scripted, branches=False),
    "drafted = plain, trees": partial(_scripted, branches=True),
    "drafted = plain, drafters": _as_served,
}
