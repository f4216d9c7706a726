"""After `update_weights`, an engine is a fresh one on the new weights. The generic suite shows that for each family."""

import math
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from lanewise import Engine, GenerationError, RequestError
from lanewise.core.kernels.cpu import kernel
from lanewise.core.kernels.cpu.ops import CpuOps
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup import updating
from lanewise.core.startup.assembly import assemble
from lanewise.core.weights.blocks import decode
from lanewise.verify.tracing import rescheduled, scoring, solo
from tests.families.llama.models import tiny_llama
from tests.families.mistral3.models import tiny_mistral3
from tests.families.qwen3_moe.models import tiny_qwen3_moe
from tests.support.models import random_tokens, unstack_experts, with_tower

TOKENS = random_tokens(40)
SMALL = {"context": 128, "parallel": 2, "no_drafts": True}
NORM, QUERIES, KEYS = "model.norm.weight", *(f"model.layers.0.self_attn.{part}_proj.weight" for part in "qk")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def weights(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def saved(folder, tensors, like):
    shutil.copytree(like, folder)
    save_file(tensors, folder / "model.safetensors")
    return folder


def rows(engine):
    """From a wide round, and from recorded ones."""
    return engine.logits(TOKENS).tolist(), engine.generate(TOKENS[:3], max_tokens=3).logprobs


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("old"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("new"), tie_word_embeddings=True, seed=1)


@pytest.fixture(scope="module")
def fresh(device):
    def fresh(folder):
        with Engine(folder, device=device, **SMALL) as engine:
            return rows(engine)

    return fresh


@pytest.fixture(scope="module")
def expected(new, fresh):
    return fresh(new)


@pytest.fixture(scope="module")
def engine(old, device):
    with Engine(old, device=device, **SMALL) as engine:
        yield engine


def test_a_trainers_tensors_give_a_fresh_engines_logits_with_no_old_prefix_and_no_compiling(
    engine, new, expected, monkeypatch
):
    assert rows(engine) != expected
    assert engine.generate(TOKENS[:3]).cached_tokens == 2
    trained = {name: torch.nn.Parameter(tensor.float() * (1 + 2**-12)) for name, tensor in weights(new).items()}
    monkeypatch.setattr(kernel, "_compile", lambda *_: pytest.fail("a kernel was compiled"))
    engine.update_weights(iter((trained | {HEAD: trained[EMBEDDING]}).items()))
    assert engine.generate(TOKENS[:3]).cached_tokens == 0
    assert rows(engine) == expected


def test_updates_of_a_few_tensors_add_up_and_copy_what_they_are_given(old, new, fresh, tmp_path, device):
    changed = {name: weights(new)[name] for name in (QUERIES, KEYS)}
    with Engine(old, device=device, **SMALL) as engine:
        engine.update_weights({QUERIES: (given := changed[QUERIES].clone())})
        given.zero_()
        engine.update_weights({KEYS: changed[KEYS].float().numpy()})
        assert rows(engine) == fresh(saved(tmp_path / "mixed", weights(old) | changed, old))


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"model.nrom.weight": torch.ones(128)}, "no tensor model.nrom.weight; the nearest is model.norm.weight"),
        ({KEYS: torch.ones(128)}, r"the shape \[128\], but should have \[128, 128\]"),
        ({KEYS: torch.ones(128, 128, dtype=torch.int8)}, "floating-point numbers, not torch.int8"),
        ({KEYS: torch.ones(128, 128, device="meta")}, "on meta"),
        ({KEYS: [1.0]}, "must map names to tensors"),
        ({f"module.{NORM}": torch.ones(128)}, "holds model.norm.weight twice"),
        ({EMBEDDING: torch.ones(384, 128), HEAD: torch.zeros(384, 128)}, "ties it"),
    ],
)
def test_one_wrong_tensor_changes_nothing(engine, wrong, cause):
    before = rows(engine)
    with pytest.raises(RequestError, match=cause):
        engine.update_weights({NORM: torch.zeros(128), **wrong})
    assert engine.generate(TOKENS[:3]).cached_tokens == 2
    assert rows(engine) == before


def test_a_reply_in_flight_goes_on_as_a_fresh_engine_would_from_its_tokens(old, new, device):
    lanes, request = assemble(Options(str(old), device=device, **SMALL)), Request(tuple(TOKENS), Sampling(3), 8)
    lanes.scheduler = rescheduled(lanes, rows=50).scheduler  # so that no device scores the prompt in one round
    lanes.submit(0, request)
    early = [token for _ in range(3) for update in lanes.advance() for token in update.tokens]
    lanes.submit(1, scoring(TOKENS * 3))
    early += lanes.advance()[0].tokens
    (failed,) = lanes.update_weights(weights(new))
    late = [logprob for _ in range(9) for update in lanes.advance() for logprob in update.logprobs]
    (continued,) = solo(lanes, [replace(request, prompt=(*TOKENS, *early), max_tokens=4)])
    assert (late, failed.stream_id, "updated" in failed.error) == (continued.logprobs, 1, True)


def test_split_layers_whose_scales_follow_their_weights_are_recorded_again(
    old, new, fresh, monkeypatch, tmp_path, device
):
    """A GPU keeps floats under a power of two, which its recordings hold. Here the CPU's matrices get one too."""
    pack = CpuOps._pack

    def scaled(self, stored, experts=1):
        return pack(self, stored, experts).times(2.0 ** math.frexp(decode(stored).abs().max())[1])

    monkeypatch.setattr(CpuOps, "_pack", scaled)
    larger = {name: 4 * tensor for name, tensor in weights(new).items()}
    with Engine(old, target_gpus=["cpu" if device == "cpu" else 0] * 2, **SMALL) as engine:
        engine.update_weights(larger)
        assert rows(engine) == fresh(saved(tmp_path / "larger", larger, old))


def test_stacked_experts_update_a_file_that_has_a_tensor_for_each(tmp_path, fresh, device):
    old, new = (tiny_qwen3_moe(tmp_path / str(seed), seed=seed, num_hidden_layers=1) for seed in range(2))
    unstack_experts(old)
    with Engine(old, device=device, **SMALL) as engine:
        engine.update_weights({f"_orig_mod.{name}": tensor for name, tensor in weights(new).items()})
        assert rows(engine) == fresh(new)


def test_the_names_in_transformers_update_a_multimodal_file_that_has_other_prefixes(tmp_path, fresh, device):
    old, new = (tiny_mistral3(tmp_path / str(seed), seed=seed, num_hidden_layers=1) for seed in range(2))
    with_tower(old, "mistral3", "language_model.model.", "language_model.lm_head.")
    with_tower(new, "mistral3", "model.language_model.")
    with Engine(old, device=device, **SMALL) as engine:
        engine.update_weights(weights(new))
        assert rows(engine) == fresh(new)


def test_files_that_have_changed_are_not_read_but_a_whole_update_needs_none(old, new, expected, tmp_path, device):
    with Engine(saved(tmp_path / "own", weights(old), old), device=device, **SMALL) as engine:
        shutil.rmtree(tmp_path / "own")
        with pytest.raises(RequestError, match="have changed since it was loaded"):
            engine.update_weights({NORM: torch.ones(128)})
        engine.update_weights(weights(new))
        assert rows(engine) == expected


def test_a_quantised_file_and_a_cache_on_disk_are_refused(old, tmp_path, device):
    gguf = tiny_llama(tmp_path / "gguf", gguf=True, num_hidden_layers=1)
    for target, more, cause in [
        (gguf, {}, "unquantised safetensors"),
        (old, {"kv_cache_dir": tmp_path}, "kv_cache_dir"),
    ]:
        with Engine(target, device=device, **SMALL, **more) as engine, pytest.raises(RequestError, match=cause):
            engine.update_weights({NORM: torch.ones(128)})


def test_an_update_that_fails_halfway_ends_the_engine(old, new, device, monkeypatch):
    monkeypatch.setattr(updating, "_overwrite", lambda *_: bytearray(1 << 60))
    with Engine(old, device=device, **SMALL) as engine:
        for call in (lambda: engine.update_weights(weights(new)), lambda: engine.logits([1])):
            with pytest.raises(GenerationError, match="updating the weights failed"):
                call()
