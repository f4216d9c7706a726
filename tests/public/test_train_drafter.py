import json
import shlex
import signal
from importlib import import_module
from types import SimpleNamespace

import pytest

from lanewise import Engine
from lanewise.core.drafters.training.trainer import Trainer
from tests.support.chat_models import chat_model
from tests.support.training import contents, ticking


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture
def train(lanewise, model, tmp_path, device, monkeypatch):
    monkeypatch.setattr(import_module("lanewise.commands.train_drafter"), "time", SimpleNamespace(monotonic=ticking()))
    flags = "--target", model, "--device", device, "--parallel", 2, "--context", 128, "--out", tmp_path / "my drafter"
    return lambda *more: lanewise("train-drafter", *flags, *more)


def test_it_trains_on_a_file_and_ends_with_figures_and_the_line_that_serves(train, model, tmp_path, device):
    lines = [json.dumps(f"What is {number}?") for number in range(4)]
    (file := tmp_path / "prompts.jsonl").write_bytes("\r\n".join(lines).encode("utf-16"))
    status, out, err = train("--minutes", 0.3, "--prompts", file)
    assert (status, "reply tokens" in err) == (0, True)
    *_, figures, launch = out.splitlines()
    assert figures.startswith("held out")
    assert shlex.split(launch) == [
        "lanewise",
        "serve",
        "--target",
        str(model),
        "--drafter",
        str(tmp_path / "my drafter"),
    ]
    with Engine(model, drafter=tmp_path / "my drafter", device=device, context=64, parallel=1) as engine:
        drafted, plain = (engine.generate("Hello", max_tokens=12, draft=draft, cache=False) for draft in (True, False))
    assert drafted.logprobs == plain.logprobs


def test_it_loads_no_tower(train, monkeypatch):
    monkeypatch.setattr("lanewise.core.startup.tower._load", lambda *_: pytest.fail("it looked for a tower"))
    status, out, _ = train("--minutes", 0.1)
    assert (status, "tokens a round" in out or "Nothing could be measured" in out) == (0, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_with_a_checkpoint(train, tmp_path, monkeypatch, number):
    step, handler = Trainer.step, signal.getsignal(number)
    monkeypatch.setattr(Trainer, "step", lambda *given: (signal.raise_signal(number), step(*given)))
    status, out, err = train("--minutes", 2)
    assert (status, "has had 1 step" in out, "goes on from there" in err) == (130, True, True)
    assert "model.safetensors" in contents(tmp_path / "my drafter")
    assert signal.getsignal(number) == handler


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--minutes", "0"], "--minutes must be above 0"),
        (["--minutes", "nan"], "--minutes must be above 0"),
        (["--prompts", "missing.jsonl"], "cannot read missing.jsonl"),
        (["--drafter-window", "8"], "the drafter of --from"),
    ],
)
def test_a_wrong_flag_is_one_line_and_leaves_no_folder(train, tmp_path, flags, cause):
    status, _, err = train(*flags)
    assert (status, cause in err, err.count("\n")) == (1, True, 1)
    assert not (tmp_path / "my drafter").exists()
