import json

import pytest
import torch

from lanewise import Engine
from lanewise.perplexity import windows_of
from tests.support.chat_models import chat_backend, chat_model

TEXT = "Read the file, then tell me what the weather is.\nHello world! Which tool should I call?\n" * 2


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [chat_model(tmp_path_factory.mktemp("model"), "llama", seed=seed) for seed in range(2)]


@pytest.fixture
def measure(lanewise, models, tmp_path, device):
    def measure(*flags, text=None):
        (file := tmp_path / "text.txt").write_bytes(TEXT.encode() if text is None else text)
        return lanewise("perplexity", file, "--target", models[0], "--device", device, "--context", 16, *flags)

    return measure


def test_windows_score_each_token_once():
    assert windows_of(range(1, 6), None, 3) == [(1, 2, 3), (3, 4, 5)]
    assert windows_of(range(1, 6), 0, 3) == [(0, 1, 2), (0, 3, 4), (0, 5)]


def test_the_figures_are_those_of_the_two_models_logits(measure, models, device):
    logprobs = []
    for model in models:
        with Engine(model, device=device, context=16, no_drafts=True) as engine:
            ids = engine.tokenizer.encode(TEXT)[:40]
            logits = [engine.logits(ids[first : first + 16])[:-1] for first in (0, 15, 30)]
            logprobs.append(torch.cat(logits).double().log_softmax(1))
    ours, theirs = logprobs
    figures = json.loads(measure("--reference", models[1], "--tokens", 40, "--json")[1])
    expected = {
        "tokens": 39,
        "perplexity": (-ours[range(39), ids[1:]].mean()).exp(),
        "reference_perplexity": (-theirs[range(39), ids[1:]].mean()).exp(),
        "kl_divergence": torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean"),
        "same_top_token": (ours.argmax(1) == theirs.argmax(1)).double().mean(),
    }
    assert {name: figures[name] for name in expected} == pytest.approx({k: float(v) for k, v in expected.items()}, 1e-5)
    _, alone, _ = measure("--tokens", 40, text=TEXT.replace("\n", "\r\n").encode("utf-16"))
    assert f"Perplexity      {figures['perplexity']:.4f} +/- " in alone


def test_a_model_diverges_from_itself_only_by_the_savings_that_it_is_given(measure, models):
    assert "KL divergence   0.000000 +/- 0.000000" in measure("--reference", models[0])[1]
    assert json.loads(measure("--reference", models[0], "--fa-window", 4, "--json")[1])["kl_divergence"] > 0.01


def test_what_cannot_be_measured_is_refused_before_any_loading(measure, tmp_path, monkeypatch):
    monkeypatch.setattr("lanewise.core.startup.assembly.assemble", lambda *_: pytest.fail("it loaded"))
    other = chat_model(tmp_path / "other", "llama")
    chat_backend(["<|im_end|>"], ["ell"]).save(str(other / "tokenizer.json"))
    for (status, _, error), cause in [
        (measure(text=b""), "no token to score"),
        (measure(text=bytes(2**24 + 1)), "larger than 16 MiB"),
        (measure("--reference", other), "has another vocabulary"),
    ]:
        assert (status, cause in error) == (1, True)
