import pytest
import torch

from lanewise import Engine
from lanewise.core.kernels.devices import ops_for
from lanewise.core.lanes.window import Window
from tests.families.ricursive.models import nvfp4_and_twin
from tests.support.dflash2 import tiny_dflash2
from tests.support.models import random_tokens, reference_logits
from tests.support.networks import Pair, Stage, assert_close, guesses

TOKENS = random_tokens(60)


@pytest.mark.parametrize("pattern", [r"mlp\.", "."], ids=["as-released", "every-matrix"])
def test_nvfp4_gives_the_logits_of_its_dequantised_twin(tiny, tmp_path, pattern):
    quantised, twin = nvfp4_and_twin(tiny.parent, tmp_path, pattern)
    with Engine(str(quantised), device="cpu", context=64, parallel=1, no_drafts=True) as engine:
        logits = torch.as_tensor(engine.logits(TOKENS))
    torch.testing.assert_close(logits, reference_logits(twin, TOKENS), rtol=0, atol=1e-4)


def test_later_layers_need_nothing_but_what_an_earlier_one_passed_on(tiny, ops):
    first, second = Pair(tiny, ops).target, Pair(tiny, ops).target

    def passed_on(model, x, layers, tokens):
        stage = Stage(ops, model.state)
        layout = stage.lay_out(Window(stage.allocation(), tokens))
        x = model.embed(layout) if x is None else x.clone()
        for index in layers:
            x = model.layer(index, x, layout, stage.pools)
        return x

    split = passed_on(second, passed_on(first, None, [0], TOKENS), [1, 2], [0] * len(TOKENS))
    assert torch.equal(split[: len(TOKENS)], passed_on(first, None, [0, 1, 2], TOKENS)[: len(TOKENS)])


@pytest.mark.gpu
@pytest.mark.interpreter
def test_the_gpus_kernels_agree_with_the_cpus_on_nvfp4_and_its_drafter(tiny, tmp_path, ops):
    target, drafter = nvfp4_and_twin(tiny.parent, tmp_path)[0], tiny_dflash2(tmp_path / "drafter")

    def outputs_on(ops):
        pair = Pair(target, ops)
        model, network, features = pair.target, pair.drafter(drafter), []
        stage = Stage(ops, model.state)
        allocation = stage.allocation()
        for chunk in (TOKENS[:22], TOKENS[22:28]):  # past the window
            layout = stage.lay_out(Window(allocation, chunk))
            passed = [model.embed(layout)]
            for index in range(len(model.blocks)):
                passed.append(model.layer(index, passed[-1], layout, stage.pools))
            stage.commit()
            features.append(torch.cat([model.residual(passed[1 + tap])[: len(chunk)] for tap in network.taps], 1))
        return model.head(passed[-1])[:6], guesses(network, [torch.cat(features).cpu(), features[1].cpu()], [7, 9])

    for got, expected in zip(outputs_on(ops), outputs_on(ops_for("cpu")), strict=True):
        assert_close(ops, got, expected)
