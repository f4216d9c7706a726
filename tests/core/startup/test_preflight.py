"""Hub models, through the hub's real client: which file a name means, and what is refused before the download."""

import json
import shutil

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch

from lanewise import Engine
from lanewise.core.errors import SetupError
from lanewise.core.options import Options
from lanewise.core.startup.preflight import preflight
from lanewise.core.weights.source import open_checkpoint
from tests.families.llama.models import tiny_llama
from tests.families.qwen35.drafters import tiny_dflash
from tests.families.qwen35.models import tiny_qwen35
from tests.support.convert import finish
from tests.support.files import refused, write_gguf, write_safetensors
from tests.support.hub import serving
from tests.support.steering import write_control_vector


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path) as hub:
        yield hub


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"), gguf=True)


def publish(hub, source, repo="org/repo", **config):
    folder = shutil.copytree(source, hub.remote / repo, ignore=shutil.ignore_patterns("*.gguf"))
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))


def publish_gguf(hub, source, keys={}, tensors={}):  # noqa: B006
    """With a header that takes several requests, as a vocabulary makes it."""
    (hub.remote / "org/repo").mkdir(parents=True)
    checkpoint, writer = open_checkpoint(str(source)), gguf.GGUFWriter(hub.remote / "org/repo/m-F32.gguf", "llama")
    for key, value in {**checkpoint.metadata, "general.description": "x" * 100_000, **keys}.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, info in checkpoint.tensors.items():
        writer.add_tensor(name, checkpoint.floats(name, *info.shape).numpy().astype(tensors.get(name, np.float32)))
    finish(writer)


def weights_downloaded(hub):
    return [file for file in hub.downloads if file.endswith((".gguf", ".safetensors"))]


@pytest.mark.parametrize("obeys_ranges", [True, False])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"keys": {"general.architecture": "toy"}}, "^org/repo: the architecture toy is not supported"),
        ({"keys": {"prism.hadamard.version": 1}}, "prism.hadamard.version is 1"),
        ({"keys": {"llama.rope.scaling.type": "longrope"}}, "rope scaling is not supported"),
        ({"keys": {"tokenizer.ggml.model": "bert", "tokenizer.ggml.tokens": ["a"]}}, "unknown kind of tokenizer"),
        ({"keys": {"general.alignment": 3}}, "^org/repo/m-F32.gguf: the header is damaged"),
        ({"tensors": {"blk.1.ffn_up.weight": np.float64}}, "unsupported type F64"),
    ],
)
def test_a_gguf_is_refused_from_its_header(hub, llama, change, cause, obeys_ranges):
    publish_gguf(hub, llama, **change)
    hub.obeys_ranges = obeys_ranges
    with refused(cause):
        Engine("org/repo", device="cpu")
    assert not hub.downloads
    assert hub.ranged.total() <= 1 << 18 < (hub.remote / "org/repo/m-F32.gguf").stat().st_size // 4


@pytest.mark.parametrize(
    ("config", "cause", "needs_headers"),
    [
        ({"model_type": "mamba"}, "the architecture mamba is not supported", False),
        ({"quantization_config": {"quant_method": "hqq"}}, r"^org/repo: quantised safetensors \(hqq\)", False),
        ({"quantization_config": {"quant_method": "gptq", "group_size": 32, "desc_act": True}}, "act-order", False),
        ({"final_logit_softcapping": 30}, "a soft cap is not supported", True),
        ({"num_hidden_layers": 3}, "the tensor model.layers.2.* is missing", True),
    ],
)
def test_safetensors_are_refused_from_their_config_and_headers(hub, llama, config, cause, needs_headers):
    publish(hub, llama.parent, **config)
    with refused(cause):
        Engine("org/repo", device="cpu")
    assert (hub.downloads, bool(hub.ranged)) == (["config.json"], needs_headers)


def test_a_control_vector_of_another_width_is_refused_before_the_download(hub, llama, tmp_path):
    publish(hub, llama.parent)
    with refused(r"should be F32 \[128\]"):
        Engine("org/repo", device="cpu", control_vector=write_control_vector(tmp_path / "a.gguf", {1: torch.ones(96)}))
    assert not weights_downloaded(hub)


def test_a_drafter_or_a_scorer_is_refused_before_any_model_is_downloaded(hub, llama, tmp_path):
    publish(hub, tiny_qwen35(tmp_path / "target"))
    publish(hub, dflash := tiny_dflash(tmp_path / "drafter"), "org/good")
    publish(hub, dflash, "org/bad", num_target_layers=99)
    with refused("^org/bad: this drafter is for a target of 99 layers"):
        preflight(Options("org/repo", drafter="org/bad", device="cpu"))
    with refused("^org/good: it is a DFlash drafter"):
        preflight(Options("org/good", device="cpu"))
    with refused("^org/repo: the qwen35 family cannot be a --prefill-drafter"):
        preflight(Options(str(llama), prefill_compression="auto", prefill_drafter="org/repo", device="cpu"))
    preflight(Options("org/repo", drafter="org/good", device="cpu"))
    assert not weights_downloaded(hub)


def test_a_device_is_refused_before_any_download(hub, llama):
    publish(hub, llama.parent)
    with pytest.raises(SetupError, match="--device cuda:99 cannot be used"):
        Engine("org/repo", device="cuda:99")
    assert not hub.downloads


def test_a_sound_model_is_downloaded_once_and_then_needs_no_hub(hub, llama):
    publish_gguf(hub, llama)
    options = {"device": "cpu", "context": 16, "parallel": 1, "no_drafts": True}
    with Engine("org/repo:F32", **options) as fetched, Engine(str(llama), **options) as local:
        assert torch.equal(fetched.logits([1, 2]), local.logits([1, 2]))
    hub.requests = 0
    preflight(Options("org/repo:F32"))
    assert (hub.downloads, hub.requests) == (["m-F32.gguf"], 0)


BESIDE = ["m-Q8_0", "mtp-m-Q8_0", "dflash-m-Q8_0", "dspark-m-Q8_0", "MTP/m-Q8_0", "m-UD-Q8_0", "m-UD-Q4_K_XL"]


def publish_toys(hub, names, repo="org/repo"):
    for name in names:
        write_gguf(hub.remote / repo / f"{name}.gguf", add=lambda writer, name=name: writer.add_name(name))


def opened(name):
    return open_checkpoint(name).metadata["general.name"]


@pytest.mark.parametrize("cached", BESIDE[1:])
def test_a_type_means_the_model_whatever_lies_beside_it_or_is_cached(hub, cached):
    publish_toys(hub, BESIDE)
    assert opened(f"org/repo/{cached}.gguf") == cached
    assert opened("org/repo:Q8_0") == "m-Q8_0"


@pytest.mark.parametrize(
    ("files", "name", "meant"),
    [
        (BESIDE, "org/repo:UD-Q8_0", "m-UD-Q8_0"),
        (BESIDE, "org/repo:Q4_K_XL", "m-UD-Q4_K_XL"),
        (BESIDE[:3], "org/repo", "m-Q8_0"),
        (["dflash-Q8_0", "dflash-F16"], "org/repo:Q8_0", "dflash-Q8_0"),
    ],
)
def test_a_name_that_the_hub_has_settled_does_not_ask_it_again(hub, files, name, meant):
    publish_toys(hub, files)
    assert opened(name) == meant
    hub.requests = 0
    assert (opened(name), hub.requests) == (meant, 0)


def test_a_drafter_never_stands_in_for_a_model(hub):
    publish_toys(hub, ["m-Q8_0", "mtp-m-Q8_0", "mtp-m-BF16"])
    with refused("name one of the repository's models .*: m-Q8_0.gguf$"):
        open_checkpoint("org/repo:BF16")
    open_checkpoint("org/repo/mtp-m-Q8_0.gguf")
    hub.down = True
    with refused("could not be downloaded"):
        open_checkpoint("org/repo:Q8_0")


@pytest.mark.parametrize("name", ["org/repo", "org/repo:Q8_0", "org/repo/m-Q8_0.gguf"])
def test_a_cached_model_outlives_a_newer_snapshot(hub, name):
    write_safetensors(hub.remote / "org/repo", {"a": torch.ones(2)})
    publish_toys(hub, ["m-Q8_0"])
    before = open_checkpoint(name).fingerprint()
    hub.commit = "b" * 40
    huggingface_hub.hf_hub_download("org/repo", "config.json")
    hub.down = True
    assert open_checkpoint(name).fingerprint() == before


def test_another_branch_in_the_cache_is_not_taken_for_main(hub):
    publish_toys(hub, ["old-Q8_0"])
    huggingface_hub.hf_hub_download("org/repo", "old-Q8_0.gguf", revision="trial")
    shutil.rmtree(hub.remote)
    publish_toys(hub, ["new-Q8_0"])
    hub.commit = "b" * 40
    assert opened("org/repo:Q8_0") == "new-Q8_0"
