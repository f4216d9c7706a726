import pytest

from tests.families.qwen2.models import tiny_qwen2
from tests.support.files import edited, load, refused


def test_a_window_that_is_off_is_ignored_and_one_that_is_on_is_refused(tmp_path):
    folder = tiny_qwen2(tmp_path)
    assert len(load(edited(folder, {"sliding_window": 131_072})).state) == 1
    with refused("use_sliding_window"):
        load(edited(folder, {"sliding_window": None, "use_sliding_window": True}))


@pytest.mark.parametrize(
    ("gguf", "name"), [(True, "blk.1.attn_k.bias"), (False, "model.layers.0.self_attn.k_proj.bias")]
)
def test_a_missing_bias_is_named(tmp_path, gguf, name):
    with refused(f"{name} is missing"):
        load(edited(tiny_qwen2(tmp_path, gguf=gguf), tensors={name: None}))
