"""Nothing that one API key or salt has cached shows to another: in memory, on disk, or between replicas."""

import pytest

from lanewise import Engine
from lanewise.cluster.routing import Router
from lanewise.core.errors import RequestError
from lanewise.core.messages.controls import make_request
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.tracing import rescheduled, trace
from tests.families.llama.models import tiny_llama
from tests.families.qwen35.models import tiny_qwen35
from tests.support.models import random_tokens

PROMPT = tuple(random_tokens(300))
CALLERS = [("", None), ("ann", None), ("bob", None), ("", "ann"), ("ann", "x"), ("an", "nx"), ("ann", "\ud800")]


def ask(owner, salt):
    return make_request(PROMPT, {"max_tokens": 2, "cache_salt": salt}, owner=owner)


@pytest.fixture(scope="module", params=[tiny_llama, tiny_qwen35])
def target(request, tmp_path_factory):
    return str(request.param(tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize("rounds_apart", [0, 20], ids=["together", "in turn"])
def test_each_caller_resumes_from_its_own_prompts_alone(target, device, rounds_apart):
    lanes = rescheduled(assemble(Options(target, device=device, context=1024, no_drafts=True)), rows=100, cached=True)
    requests, arrivals = [ask(*caller) for caller in CALLERS], [rounds_apart * n for n in range(len(CALLERS))]
    for expected in (0, len(PROMPT) - 1):
        assert {found.finish.cached_tokens for found in trace(lanes, requests, arrivals)} == {expected}


def test_prefixes_on_disk_are_kept_apart_too(target, device, tmp_path):
    def cached(*salts):
        with Engine(target, device=device, context=1024, no_drafts=True, kv_cache_dir=tmp_path) as engine:
            return [engine.generate(PROMPT, max_tokens=1, cache_salt=salt).cached_tokens for salt in salts]

    assert cached("ours") == [0]
    theirs, unsalted, ours = cached("theirs", None, "ours")
    assert (theirs, unsalted) == (0, 0)
    assert ours >= 256


def test_a_request_is_not_drawn_to_the_replica_that_has_anothers_prompt():
    router = Router()
    assert router.choose(ask("ann", None), {"first": 8, "second": 1}) == "first"
    assert [router.choose(ask(owner, None), {"first": 1, "second": 8}) for owner in ("bob", "ann")] == [
        "second",
        "first",
    ]


def test_a_salt_must_be_text():
    with pytest.raises(RequestError, match="cache_salt must be a string"):
        ask("", 7)
