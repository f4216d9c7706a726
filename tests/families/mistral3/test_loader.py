import pytest

from tests.families.llama.models import tiny_llama
from tests.families.mistral3.models import tiny_mistral3
from tests.support.files import edited, load, refused, same_model
from tests.support.models import with_tower


@pytest.mark.parametrize(
    ("prefix", "head"), [("language_model.model.", "language_model.lm_head."), ("model.language_model.", "lm_head.")]
)
def test_the_text_part_of_a_multimodal_checkpoint_loads(tmp_path, prefix, head):
    alone, folder = tiny_mistral3(tmp_path / "alone"), tiny_mistral3(tmp_path / "whole")
    with_tower(folder, "mistral3", prefix, head)
    assert same_model(load(folder), load(alone))


def test_mistral_small_is_a_plain_mistral_beside_a_tower(tmp_path):
    alone, folder = tiny_llama(tmp_path / "alone", window=24), tiny_llama(tmp_path / "whole", window=24)
    with_tower(folder, "mistral3", "language_model.model.")
    assert same_model(load(folder), load(alone))


def test_another_language_model_beside_the_tower_is_refused(tmp_path):
    with_tower(folder := tiny_mistral3(tmp_path), "mistral3", "model.")
    text = edited(folder).metadata["text_config"] | {"model_type": "mistral4"}
    with refused("language model is not supported .*mistral4"):
        load(edited(folder, {"text_config": text}))
