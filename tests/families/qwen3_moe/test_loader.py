import json

import pytest
import torch

from lanewise import ModelError
from lanewise.core.text.markup import FUNCTION_TAGS, JSON_IN_TAGS, THINK
from lanewise.families.qwen3_moe import markup
from tests.families.qwen3_moe.models import tiny_qwen3_moe
from tests.support.chat_templates import JSON
from tests.support.models import unstack_experts
from tests.support.parity import logits_of


def change(folder, **settings):
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def test_experts_load_as_the_published_files_hold_them(tmp_path):
    expected = logits_of(tiny_qwen3_moe(tmp_path), [1, 2, 3])
    unstack_experts(tmp_path)
    change(tmp_path, num_experts=6, num_local_experts=None)
    assert torch.equal(logits_of(tmp_path, [1, 2, 3]), expected)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("norm_topk_prob", False),
        ("norm_topk_prob", None),
        ("decoder_sparse_step", 2),
        ("mlp_only_layers", [0]),
        ("use_sliding_window", True),
    ],
)
def test_what_the_forward_lacks_is_refused_by_name(tmp_path, key, value):
    change(tiny_qwen3_moe(tmp_path), **{key: value})
    with pytest.raises(ModelError, match=key):
        logits_of(tmp_path, [1])


def test_the_template_tells_a_coder_from_a_model_that_reasons():
    coder = markup("<tool_call>\n<function=")
    assert (coder.thought, coder.calls) == (None, FUNCTION_TAGS)
    assert (markup(JSON).thought, markup(JSON).calls) == (THINK, JSON_IN_TAGS)
