"""Whatever is done to a model's header, it gives a reply or is refused in one line."""

import json
import random
import shutil
import struct
from dataclasses import replace

import pytest

from lanewise.core.errors import LanewiseError
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup import assembly
from lanewise.core.weights.source import open_checkpoint
from lanewise.verify.tracing import trace
from tests.support.mutation import CASES, mutated
from tests.support.suite import cases

SIZES = (1, 2, 3, 4, 8, 16, 24, 32, 48, 64, 128, 256, 4096, 2**31 - 1, 1e-30, 1e30, "yarn", "linear", "sigmoid")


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
            assembly, "open_checkpoint", lambda _, metadata=metadata: replace(checkpoint, metadata=metadata)
        )
        outcomes.add(outcome(sound))
    assert outcomes == {"served", "refused"}


def test_odd_bytes(sound, tmp_path):
    rng, outcomes = random.Random(0), set()
    target = shutil.copytree(sound, tmp_path / "model") if sound.is_dir() else tmp_path / "model.gguf"
    file = target / "model.safetensors" if sound.is_dir() else target
    data = (file if sound.is_dir() else sound).read_bytes()
    for _ in range(CASES // 5):
        file.unlink(missing_ok=True)  # an earlier model may still have it mapped
        file.write_bytes(odd_safetensors(data, rng) if sound.is_dir() else odd_gguf(data, rng))
        outcomes.add(outcome(target))
    assert outcomes - {"served"} == {"refused"}


def odd_gguf(data, rng):
    changed, at = bytearray(data), rng.randrange(data.rindex(b".weight") + 40)
    changed[at] = rng.choice([0, 1, 2, 8, 9, 255, changed[at] ^ 1 << rng.randrange(8)])
    print(at, data[max(at - 50, 0) : at + 1], changed[at])
    return changed


def odd_safetensors(data, rng):
    (size,) = struct.unpack_from("<Q", data)
    header = json.dumps(mutated(json.loads(data[8 : 8 + size]), rng, ["F32", "F16", "U8", "I32", "F8_E4M3"])).encode()
    return struct.pack("<Q", len(header)) + header + data[8 + size :]
