import json

import pytest

from tests.families.smollm3.models import tiny_smollm3
from tests.support.files import edited, load, refused
from tests.support.models import random_tokens, reference_logits
from tests.support.parity import assert_logits_match

TOKENS = random_tokens(40)


@pytest.mark.parametrize(
    ("config", "dropped"),
    [
        ({"no_rope_layers": [0, 1, 0, 1, 1, 0]}, []),
        ({"no_rope_layer_interval": 2}, ["no_rope_layers"]),
        ({}, ["no_rope_layers", "no_rope_layer_interval", "rope_parameters", "tie_word_embeddings"]),
    ],
    ids=["listed", "interval", "silent"],
)
def test_the_config_says_which_layers_have_rope_as_it_does_to_transformers(tmp_path, config, dropped):
    file = tiny_smollm3(tmp_path, **config) / "config.json"
    file.write_text(
        json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key not in dropped})
    )
    assert_logits_match(tmp_path, TOKENS, reference_logits(tmp_path, TOKENS))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_sliding_window": True, "sliding_window": 16}, "a sliding window is not supported"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers has 2 values for 5 layers"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope scaling is not supported .*dynamic"),
    ],
)
def test_an_unsupported_config_is_refused_by_its_cause(tmp_path, settings, cause):
    with refused(cause):
        load(edited(tiny_smollm3(tmp_path), settings))
