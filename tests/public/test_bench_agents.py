"""`lanewise bench --agents`, against a server of its own and against one that is running."""

import json

import pytest
from typer.testing import CliRunner

from lanewise.commands import app
from lanewise.core.errors import GenerationError, SetupError
from lanewise.server.access import Access
from tests.support.chat_models import chat_model
from tests.support.operation import serving

BRIEF = ["--agents", "3", "--turns", "3", "--system-words", "200", "--tokens", "4"]


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr("lanewise.bench.agents._LONGEST_PAUSE_S", 0.01)
    monkeypatch.setattr("lanewise.bench.agents._OUTPUT_WORDS", (5, 30))
    return lambda *flags: CliRunner().invoke(app, ["bench", *flags], catch_exceptions=False).stdout


def test_agents_on_a_model_find_most_of_their_prompts_cached(bench, tmp_path, device):
    figures = json.loads(bench(*BRIEF, "--target", str(chat_model(tmp_path)), "--device", device, "--json"))
    assert 0.75 < figures["cached_share"] < 1
    assert 0 < figures["median_first_token_ms"] <= figures["p99_first_token_ms"]


def test_agents_drive_a_running_server_with_its_key(bench):
    with serving(access=Access(["secret"])) as served:
        lines = bench(*BRIEF, "--url", f"{served.url}/v1/", "--api-key", "secret").splitlines()
        assert lines[0] == "3 agents on 'script'"
        with pytest.raises(GenerationError, match="/v1/models answered 401"):
            bench(*BRIEF, "--url", served.url)
    with pytest.raises(GenerationError, match="could not be reached"):
        bench(*BRIEF, "--url", served.url)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--agents", "2"], "either a --target to serve, or the --url"),
        (["--agents", "2", "--url", "http://127.0.0.1", "--target", "a"], "either a --target to serve, or the --url"),
        (["--agents", "2", "--url", "localhost:8080"], "must start with http://"),
        (["--agents", "2", "--synthetic", "qwen35-0.8b"], "has no tokenizer"),
        (["--url", "http://127.0.0.1"], "--url needs --agents"),
        ([], "name one model"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(bench, flags, cause):
    with pytest.raises(SetupError, match=cause):
        bench(*flags)
