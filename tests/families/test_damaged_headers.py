"""Whatever is done to a model's header, it gives a reply or is refused in one line."""

import random
import shutil
from dataclasses import replace

import pytest

from lanewise.core.errors import LanewiseError
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup import assembly, loading
from lanewise.core.weights.source import open_checkpoint
from lanewise.verify.tracing import trace
from tests.support.mutation import CASES, SIZES, mutated, odd_gguf, odd_safetensors, rewrite
from tests.support.suite import cases


@pytest.fixture(
    scope="module",
    params=cases(
        lambda models: {"gguf": (models.tiny, True)} | ({"hf": (models.tiny, False)} if models.safetensors else {})
    ),
)
def sound(request, tmp_path_factory):
    make, gguf = request.param
    return make(tmp_path_factory.mktemp("sound"), gguf=gguf)


def outcome(target):
    try:
        lanes = assembly.assemble(
            Options(str(target), device="cpu", parallel=1, context=8, no_drafts=True, no_prefix_cache=True)
        )
    except LanewiseError as error:
        return "refused" if str(error).isprintable() else str(error)
    (got,) = trace(lanes, [Request((1, 2, 3), Sampling(0), 2)])
    assert got.finish or "not finite" in got.error
    return "served"


def test_odd_settings(sound, monkeypatch):
    checkpoint, rng, outcomes = open_checkpoint(str(sound)), random.Random(0), set()
    for _ in range(CASES // 5):
        metadata = mutated(dict(checkpoint.metadata), rng, SIZES)
        print({key: value for key, value in metadata.items() if checkpoint.metadata.get(key) != value})
        monkeypatch.setattr(
            loading, "open_checkpoint", lambda _, metadata=metadata: replace(checkpoint, metadata=metadata)
        )
        outcomes.add(outcome(sound))
    assert outcomes == {"served", "refused"}


def test_odd_bytes(sound, tmp_path):
    rng, outcomes = random.Random(0), set()
    target = shutil.copytree(sound, tmp_path / "model") if sound.is_dir() else tmp_path / "model.gguf"
    file = target / "model.safetensors" if sound.is_dir() else target
    data = (file if sound.is_dir() else sound).read_bytes()
    for _ in range(CASES // 5):
        rewrite(file, odd_safetensors(data, rng) if sound.is_dir() else odd_gguf(data, rng))
        outcomes.add(outcome(target))
    assert outcomes - {"served"} == {"refused"}
