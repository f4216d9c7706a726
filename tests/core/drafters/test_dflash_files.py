"""Which files load as a DFlash, what is read from them, and which are refused."""

from math import prod

import pytest
import torch

from lanewise.core.drafters.dflash import Defaults, is_dflash
from lanewise.core.drafters.dflash.config import Config
from lanewise.core.drafters.dflash.sizes import Sizes
from lanewise.core.family import family_of, open_synthetic
from lanewise.core.state.kinds import Ring
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.formats import F32
from lanewise.core.weights.loading import Dialect
from lanewise.core.weights.source import open_checkpoint
from tests.families.qwen35.drafters import DFLASH_GGUFS, tiny_dflash
from tests.families.qwen35.models import tiny_qwen35
from tests.support.files import edited, refused
from tests.support.networks import Pair

FORMS = ["safetensors", "bare", *DFLASH_GGUFS]
DEFAULTS = Defaults(mask_token=248_070, rope_base=1e7)
SLIDING, FULL = "sliding_attention", "full_attention"


def tensor(*shape):
    return TensorInfo(F32, shape)


@pytest.fixture(scope="module")
def target_path(tmp_path_factory):
    return tiny_qwen35(tmp_path_factory.mktemp("target"), gguf=True)


@pytest.fixture(scope="module")
def pair(target_path, ops):
    return Pair(target_path, ops)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {form: tiny_dflash(tmp_path_factory.mktemp("draft"), form=form) for form in FORMS}


@pytest.mark.parametrize("form", ["safetensors", *DFLASH_GGUFS])
def test_every_dialect_gives_the_same_settings(pair, files, form):
    network = pair.drafter(files[form])
    assert (network.taps, network.feature_width, network.block_size, network.mask_token) == ((0, 2, 3), 384, 8, 380)
    assert network.embedding is pair.target.embedding
    assert network.output is pair.target.output


@pytest.mark.parametrize("form", FORMS)
def test_a_dflash_is_known_by_its_tensors(files, form):
    assert is_dflash(open_checkpoint(str(files[form])))


def test_a_whole_model_is_no_dflash(pair, target_path):
    for path in (target_path, target_path.parent):
        assert not is_dflash(open_checkpoint(str(path)))
        assert pair.drafter(path) is None


def test_a_bare_file_is_no_target(files):
    with refused("needs a config.json"):
        family_of(open_checkpoint(str(files["bare"])))


def test_nested_settings_win_over_those_at_the_top(pair, files):
    nested = {"block_size": 4, "mask_token_id": 1, "target_layer_ids": None}
    top = {"mask_token_id": 2, "target_layer_ids": [3, 1, 0], "dflash_config": nested}
    network = pair.drafter(edited(files["safetensors"], top))
    assert (network.block_size, network.mask_token, network.taps) == (4, 1, (3, 1, 0))


def test_the_rotary_base_may_be_nested(pair, files):
    nested = edited(files["safetensors"], {"rope_theta": None, "rope_parameters": {"rope_theta": 5e4}})
    first, second = (pair.drafter(source).layers[0].attention.frequencies for source in (nested, files["safetensors"]))
    assert torch.equal(first, second)


@pytest.mark.parametrize(("depth", "taps"), [(64, (1, 16, 31, 46, 61)), (40, (1, 10, 19, 28, 37))])
def test_unnamed_taps_are_those_of_the_published_drafters(files, depth, taps):
    sizes = Sizes(width=2048, layers=8, ffn_width=6144, heads=32, kv_heads=4, head_size=128, taps=5)
    lucebox = edited(files["lucebox"], {"qwen35-dflash-draft.dflash.target_layer_ids": None})
    assert Config.from_gguf(lucebox, sizes, depth, DEFAULTS).taps == taps
    assert Config.from_hf(open_checkpoint(str(files["bare"])), sizes, depth, DEFAULTS).taps == taps


@pytest.mark.parametrize(
    ("config", "window", "windows"),
    [
        ({"layer_types": [FULL, SLIDING, SLIDING]}, None, [0, 24, 24]),
        ({"layer_types": [FULL, SLIDING, SLIDING]}, 7, [0, 7, 7]),
        ({"layer_types": [FULL, SLIDING, SLIDING]}, 0, [0, 0, 0]),
        ({"layer_types": [SLIDING] * 3, "use_sliding_window": False}, None, [0, 0, 0]),
        ({"layer_types": [FULL] * 3}, None, [0, 0, 0]),
        ({"layer_types": [FULL] * 3}, 7, [7, 7, 0]),
        ({"layer_types": None}, None, [24, 24, 0]),
    ],
)
def test_a_window_follows_the_pattern_or_else_spares_the_last_layer(pair, tmp_path, config, window, windows):
    network = pair.drafter(tiny_dflash(tmp_path, num_hidden_layers=3, **config), window=window)
    assert [layer.cache.window if isinstance(layer.cache, Ring) else 0 for layer in network.layers] == windows
    assert [layer.attention.causal for layer in network.layers] == list(map(bool, windows))
    assert sorted(layer for kind in network.state for layer in kind.layers) == [0, 1, 2]


@pytest.mark.parametrize(
    ("form", "config", "cause"),
    [
        ("bare", {"hidden_size": 64}, "a target of width 64, not 128"),
        ("safetensors", {"num_target_layers": 64}, "a target of 64 layers, not 4"),
        ("safetensors", {"vocab_size": 500}, "a target of 500 tokens, not 384"),
        ("llama.cpp", {"vocab_size": 500}, "a target of 500 tokens, not 384"),
        ("lucebox", {"vocab_size": 500}, "a target of 500 tokens, not 384"),
        ("llama.cpp", {"target_layer_ids": [1, 4]}, "taps layer 4, but the target's layers are 0 to 3"),
        ("forks", {"target_layer_ids": [-1, 2]}, "taps layer -1"),
        ("lucebox", {"mask_token_id": 384}, "mask token 384 .*--drafter-mask-token"),
        ("bare", {}, "mask token 248070 .*--drafter-mask-token"),
        ("bare", {"head_dim": 24}, "heads of 24 are not supported"),
        ("bare", {"num_key_value_heads": 3}, "4 query heads cannot share 3 key heads"),
    ],
)
def test_a_drafter_for_another_target_is_refused_by_name(pair, tmp_path, form, config, cause):
    with refused(f"^stranger: .*{cause}"):
        pair.drafter(tiny_dflash(tmp_path / "stranger", form=form, **config))


@pytest.mark.parametrize(
    ("form", "settings", "tensors", "cause"),
    [
        ("safetensors", {"architectures": ["DFlash2DraftModel"]}, {}, "attention_conv.base_kernel is missing"),
        ("bare", {}, {"candidate_selector.successor_codebook": tensor(384, 8)}, "base_kernel is missing"),
        ("llama.cpp", {}, {"selector_hidden.weight": tensor(8, 128)}, "attn_conv_base is missing"),
        ("llama.cpp", {}, {"markov_w1.weight": tensor(384, 8)}, "DSpark drafters"),
        ("lucebox", {}, {"blk.0.attn_gate.weight": tensor(4, 128)}, "attn_gate.weight cannot be used"),
        ("forks", {}, {"blk.1.post_attention_norm.weight": None}, "blk.1.post_attention_norm.weight is missing"),
        ("llama.cpp", {}, {"fc.weight": tensor(128, 400)}, r"fc.weight has the shape \[128, 400\]"),
        ("llama.cpp", {}, {"fc.weight": tensor(0, 384)}, "fc.weight is empty"),
        ("llama.cpp", {"dflash.block_count": 5}, {}, "claims 5 layers, but holds 2"),
        ("llama.cpp", {"dflash.target_layers": [1, 2]}, {}, "names 2 taps, but its projection takes 3"),
        ("llama.cpp", {"dflash.target_layers": "all"}, {}, "target_layers must be a list of whole numbers"),
        ("llama.cpp", {"dflash.block_size": 1}, {}, "block size of 1 is not supported"),
        ("llama.cpp", {"dflash.block_size": 10**9}, {}, "block size of 1,000,000,000 is not supported"),
        ("llama.cpp", {"dflash.rope.freq_base": 1.0}, {}, "rotary base must be more than 1"),
        ("llama.cpp", {"dflash.rope.scaling.type": "longrope"}, {}, "rope scaling is not supported .*longrope"),
        ("safetensors", {"rope_scaling": {"type": "dynamic"}}, {}, "rope scaling is not supported .*dynamic"),
        ("safetensors", {"final_logit_softcapping": 30.0}, {}, "capping the logits is not supported"),
    ],
)
def test_a_later_design_or_a_damaged_file_is_refused_by_its_cause(pair, files, form, settings, tensors, cause):
    with refused(cause):
        pair.drafter(edited(files[form], settings, tensors))


def test_the_synthetic_drafter_is_the_published_one():
    checkpoint = open_synthetic("qwen35-27b-dflash", torch.device("cpu"))
    config = Config.from_gguf(checkpoint, Sizes.of(checkpoint, Dialect()), 64, DEFAULTS)
    assert is_dflash(checkpoint)
    assert (len(checkpoint.tensors), sum(prod(info.shape) for info in checkpoint.tensors.values())) == (
        58,
        1_730_213_120,
    )
    assert (config.taps, config.block_size, config.window) == ((1, 16, 31, 46, 61), 16, 0)
