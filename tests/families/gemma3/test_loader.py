import pytest

from lanewise.core.state.kinds import Ring
from tests.families.gemma3.models import tiny_gemma3
from tests.support.files import edited, load, refused, same_model
from tests.support.models import with_tower

LAYERS = {"num_hidden_layers": 7, "layer_types": None}


@pytest.fixture(scope="module")
def gguf_path(tmp_path_factory):
    return tiny_gemma3(tmp_path_factory.mktemp("gemma3"), gguf=True, **LAYERS)


def test_all_but_every_sixth_layer_slide_unless_the_file_says_otherwise(gguf_path):
    gguf = edited(gguf_path, {"gemma3.attention.sliding_window_pattern": None})
    for checkpoint in (gguf, edited(gguf_path.parent, {"layer_types": None})):
        assert [kind.layers for kind in load(checkpoint).state if isinstance(kind, Ring)] == [(0, 1, 2, 3, 4, 6)]


def test_the_ropes_are_read_as_the_published_configs_spell_them(gguf_path):
    old = {"rope_theta": 1e5, "rope_local_base_freq": 1e3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    assert same_model(load(edited(gguf_path.parent, old | {"rope_parameters": None})), load(gguf_path.parent))


def test_the_text_part_of_a_multimodal_checkpoint_loads(tmp_path):
    alone, folder = (tiny_gemma3(tmp_path / name, tie_word_embeddings=True) for name in ("alone", "whole"))
    with_tower(folder, "gemma3", "language_model.model.")
    assert same_model(load(folder), load(alone))


@pytest.mark.parametrize(("key", "value"), [("attn_logit_softcapping", 50.0), ("use_bidirectional_attention", True)])
def test_what_the_forward_lacks_is_refused_by_name(gguf_path, key, value):
    with refused(key):
        load(edited(gguf_path.parent, {key: value}))
