"""New weights, written over a family's loaded ones, give the logits of a fresh start."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.tracing import difference, scoring, solo
from tests.support.models import random_tokens
from tests.support.suite import cases


@pytest.mark.parametrize(
    "make", cases(lambda models: models.makers(models.state_variants) if models.safetensors else {})
)
def test_updated_equals_fresh(make, tmp_path, device):
    options = Options(str(make(tmp_path, gguf=False)), device=device, context=64, parallel=1, no_drafts=True)
    lanes, file, generator = assemble(options), tmp_path / "model.safetensors", torch.Generator().manual_seed(0)
    tensors = {
        name: (old * (0.5 + torch.rand(old.shape, generator=generator))).to(old.dtype)
        if old.is_floating_point()
        else old.flip(0)
        for name, old in load_file(file).items()
    }
    requests = [scoring(random_tokens(count)) for count in (3, 40)]  # a recorded round, and on a CPU a wide one
    (before,) = solo(lanes, requests[:1])
    lanes.update_weights(tensors)
    save_file(tensors, file)
    fresh = solo(assemble(options), requests)
    assert [difference(*pair) for pair in zip(solo(lanes, requests), fresh, strict=True)] == [None] * 2
    assert difference(before, fresh[0])
