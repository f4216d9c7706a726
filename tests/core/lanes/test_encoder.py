"""An image's rows ignore all else, and are made no more often than they must be."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from lanewise.core.images.processor import Frame
from lanewise.core.lanes import encoder
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.model.vit import VisionTransformer
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.checks import verify
from lanewise.verify.tracing import difference, rescheduled, solo, trace
from tests.families.qwen35.drafters import tiny_dflash
from tests.families.qwen35.models import seeing_qwen35
from tests.support.chat_models import CHAT_VOCAB
from tests.support.images import file_of, noise


@pytest.fixture(scope="module")
def options(tmp_path_factory, device):
    folder = seeing_qwen35(tmp_path_factory.mktemp("model"))
    drafter = tiny_dflash(tmp_path_factory.mktemp("drafter"), vocab_size=CHAT_VOCAB)
    return Options(str(folder), drafter=str(drafter), device=device, context=2048, parallel=3, image_max_tokens=128)


@pytest.fixture(scope="module")
def lanes(options):
    return assemble(options)


@pytest.fixture
def encoded(monkeypatch):
    """The sizes of the frames that the tower has begun."""
    sizes, encode = [], VisionTransformer.encode
    monkeypatch.setattr(
        VisionTransformer, "encode", lambda self, pixels: sizes.append(pixels.shape) or encode(self, pixels)
    )
    return sizes


@pytest.fixture
def stepwise(monkeypatch):
    """A clock by which every step of the tower uses up its turn."""
    ticks = iter(range(10**9))
    monkeypatch.setattr(encoder, "time", SimpleNamespace(monotonic=lambda: next(ticks) * 0.015))
    monkeypatch.setattr(encoder, "_ALONE_S", encoder._BESIDE_S)


def request(lanes, *seeds, pixels=True, **fields):
    """Each image follows a few tokens of text."""
    prompt, frames, processor = [], [], lanes.summary.images
    for seed in seeds:
        picture, start = processor.picture(file_of(noise(288, 256, seed))), len(prompt) + 3
        frames.append(Frame(picture if pixels else replace(picture, pixels=None), 0, start, start + 72))
        prompt += [1, 2, 3] + [0] * 72
    return Request((*prompt, 4), Sampling(0), **{"max_tokens": 6} | fields, ignore_eos=True, frames=tuple(frames))


def image_results(lanes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lanewise.verify.checks.SAMPLINGS", {})  # those of text have their own tests
        return {result.check.removeprefix("images: "): result for result in verify(lanes, 10)}


def test_verify_holds_images_to_every_equality(lanes):
    results = image_results(lanes)
    assert len(results) == 6
    assert [result.fault for result in results.values()] == [None] * 6
    assert results["drafted = plain"].accepted > 0
    assert results["resumed = fresh"].cached > 3 * 70


def test_verify_catches_a_key_that_ignores_the_pixels(lanes, monkeypatch):
    keyed = Request.keyed
    monkeypatch.setattr(Request, "keyed", lambda self, tokens: keyed(replace(self, frames=()), tokens))
    assert image_results(lanes)["cached = fresh"].fault


@pytest.mark.parametrize("rows", [7, None])
def test_more_images_than_the_budget_holds_are_each_encoded_once(lanes, encoded, stepwise, rows):
    requests = [request(lanes, *range(first, first + 6), pixels=first == 0) for first in (0, 6, 12)]
    plain = solo(lanes, requests)
    encoded.clear()
    together = trace(rescheduled(lanes, rows=rows), requests, arrivals=[0, 2, 9])
    assert [difference(*pair) for pair in zip(together, plain, strict=True)] == [None] * 3
    assert len(encoded) == 18


def test_a_decoding_stream_gets_a_token_between_the_towers_steps(lanes, stepwise):
    own = rescheduled(lanes)
    own.submit(0, Request((1, 2), Sampling(0), 50, ignore_eos=True))
    own.advance()
    own.submit(1, request(lanes, 0))
    rounds = []
    while not rounds or 1 not in rounds[-1]:
        rounds.append({update.stream_id for update in own.advance() if update.tokens})
    own.close()
    assert len(rounds) >= 3
    assert all(0 in streams for streams in rounds)


def test_rows_are_shared_only_where_prefixes_may_be(lanes, encoded):
    lanes.cache.clear()
    own, first = rescheduled(lanes, cached=True), request(lanes, 0)
    moved = replace(first, prompt=(9, *first.prompt[1:]))
    for asked, count in [(first, 1), (moved, 1), (replace(moved, namespace=b"b"), 2), (replace(moved, cache=False), 3)]:
        trace(own, [asked])
        assert len(encoded) == count


def test_a_prefix_that_ends_inside_an_image_is_resumed(lanes):
    lanes.cache.clear()
    asked = request(lanes, 0, checkpoints=(40,))
    (fresh,), (resumed,) = (
        trace(rescheduled(lanes, cached=True), [replace(asked, prompt=(*asked.prompt, last))]) for last in (5, 6)
    )
    assert (fresh.finish.cached_tokens, resumed.finish.cached_tokens) == (0, 40)
    assert difference(resumed, solo(lanes, [resumed.request])[0]) is None


def test_a_tower_that_runs_out_of_memory_fails_that_request_alone(lanes, monkeypatch):
    def short(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(VisionTransformer, "_feed_forward", short)
    failed, text = trace(rescheduled(lanes), [request(lanes, 0), Request((1, 2), Sampling(0), 4, ignore_eos=True)])
    assert "ran out of memory" in failed.error
    assert len(text.tokens) == 4


def test_a_prefix_on_disk_serves_the_same_pixels_and_no_others(options, tmp_path, encoded):
    def run(seed):
        lanes = assemble(replace(options, kv_cache_dir=str(tmp_path), no_drafts=True))
        encoded.clear()
        (found,) = trace(lanes, [request(lanes, seed)])
        lanes.close()
        return found.finish.cached_tokens, len(encoded), found.logprobs

    first, again, other = run(0), run(0), run(1)
    assert (first[:2], again[:2], other[:2]) == ((0, 1), (75, 0), (0, 1))
    assert first[2] == again[2] != other[2]


def test_layers_split_between_devices_give_the_same_reply(lanes, options):
    split = assemble(replace(options, device="auto", target_gpus="cpu,cpu", no_drafts=True))
    whole = lanes if options.device == "cpu" else split
    asked = request(lanes, 0, 1)
    assert difference(trace(rescheduled(split, rows=20), [asked])[0], solo(whole, [asked])[0]) is None
