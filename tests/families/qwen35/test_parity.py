import numpy as np
import pytest
import torch

from tests.support.models import FIXTURES
from tests.support.parity import assert_logits_match


@pytest.mark.skipif(not FIXTURES.exists(), reason="the fixtures are not beside this checkout")
@pytest.mark.parametrize("quant", ["bf16", "q4_k_m"])
@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_a_file_from_llama_cpp_gives_its_recorded_logits(architecture, quant):
    folder, name = FIXTURES / "qwen35", f"tiny-{architecture}-{quant}"
    with np.load(folder / f"{name}.expected.npz") as expected:
        assert_logits_match(folder / f"{name}.gguf", expected["tokens"].tolist(), torch.from_numpy(expected["logits"]))
