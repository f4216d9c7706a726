import json

import pytest
import torch

from lanewise import ModelError
from tests.families.granite.models import EXPERTS, publish, tiny_granite
from tests.support.parity import logits_of


def test_experts_load_under_the_names_of_the_published_files(tmp_path):
    expected = logits_of(tiny_granite(tmp_path, **EXPERTS), [1, 2, 3])
    publish(tmp_path)
    assert torch.equal(logits_of(tmp_path, [1, 2, 3]), expected)


@pytest.mark.parametrize(("key", "value"), [("hidden_act", "relu"), ("logits_scaling", 0)])
def test_what_the_forward_lacks_is_refused_by_name(tmp_path, key, value):
    config = tiny_granite(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: value}))
    with pytest.raises(ModelError, match=key):
        logits_of(tmp_path, [1])
