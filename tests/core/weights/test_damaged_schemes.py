"""Whatever is done to a quantisation's config or to its tensors' header, a matrix is read or refused in one line."""

import json
import random
from functools import partial

import pytest

from lanewise.core.weights.source import open_checkpoint
from lanewise.core.weights.unimplemented import refuse_unimplemented
from tests.core.weights.test_quantised_safetensors import CASES as SCHEMES
from tests.core.weights.test_quantised_safetensors import WIDE
from tests.support import pulsar
from tests.support.files import write_gguf, write_safetensors
from tests.support.kernels import randn
from tests.support.mutation import CASES, SIZES, assert_works_or_refuses, mutated, odd_byte, odd_safetensors, rewrite
from tests.support.quantisers import BLOCK_FP8, Scheme

WORDS = [*SIZES, "fp8", "mxfp4", "modelopt", "compressed-tensors", "gptq", "gptq_v2", "awq", "auto-round", "NVFP4"]
WORDS += ["bits", "sym", "group_size", "format", "backend", "dynamic", "extra_config", "transform_config", "float"]
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {
        "blocks": {"weights": {"type": "float", "num_bits": 8, "block_structure": [128, 128]}},
        "groups": {"format": "pack-quantized", "weights": {"type": "int", "num_bits": 4, "group_size": 128}},
    },
    "sparsity_config": {"format": "dense"},
    "transform_config": {"config_groups": {"r": {"apply": [{"location": "weight_input"}]}}},
}


@pytest.mark.parametrize("part", ["config", "header"])
def test_odd_safetensors(part, tmp_path):
    def attempt(case):
        name, config = case
        (folder := tmp_path / name).joinpath("config.json").write_text(json.dumps({"model_type": "toy"} | config))
        if part == "header":
            rewrite(folder / "model.safetensors", odd_safetensors(sound[name][1], rng))
        checkpoint, shape = open_checkpoint(str(folder)), schemes[name][1]
        refuse_unimplemented(checkpoint, own_settings=True)
        assert checkpoint.floats("a.weight", *shape).shape == shape

    def cases():
        for name in rng.choices([*sound], k=CASES):
            config = {"quantization_config": sound[name][0]}
            yield name, mutated(config, rng, WORDS) if part == "config" else config

    rng, sound, compressed = random.Random(0), {}, Scheme(COMPRESSED, partial(BLOCK_FP8.write, scale="weight_scale"))
    schemes = SCHEMES | {f"compressed {copy}": (compressed, WIDE, None) for copy in range(4)}
    for name, (scheme, shape, _) in schemes.items():
        folder = write_safetensors(tmp_path / name, scheme.write("a", randn(*shape))[0])
        sound[name] = scheme.config, (folder / "model.safetensors").read_bytes()
    assert_works_or_refuses(attempt, cases())


def test_odd_bytes_among_pulsars_types(tmp_path):
    def attempt(data):
        rewrite(file, data)
        checkpoint = open_checkpoint(str(file))
        assert all(checkpoint.floats(name, 128, 128).shape == (128, 128) for name in tensors)

    tensors = {f"t{kind}": pulsar.small_floats(randn(128, 128), kind)[0] for kind in (38, 39, 40, 41)}
    file = pulsar.described(write_gguf(tmp_path / "a.gguf", pulsar.stand_ins(tensors)), tensors)
    sound, rng = file.read_bytes(), random.Random(0)
    assert_works_or_refuses(attempt, (odd_byte(sound, rng, sound.index(b"t41") + 40) for _ in range(CASES)))
