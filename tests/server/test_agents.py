"""Real coding agents complete a turn with a tool call, set up as docs/clients.md says. Each runs if it is on PATH.

The model is scripted, behind Qwen3.5's template. An agent has a home of its own, and the server is also its proxy, so
whatever else it tries to reach is refused on this machine.
"""

import json
import os
import shutil
import subprocess

import pytest

from lanewise.families.qwen35.chat import markup
from tests.server.conftest import scripted_server
from tests.support.chat_models import chat_tokenizer
from tests.support.chat_templates import real_template
from tests.support.wire import call

CONTEXT = 200_000
COMMAND, OUTPUT, ANSWER = "echo lane''wise-42", "lanewise-42", "The command ran."

CODEX_CONFIG = """
model = "script"
model_provider = "lanewise"
model_context_window = {context}
web_search = "disabled"
check_for_update_on_startup = false
analytics = {{ enabled = false }}
feedback = {{ enabled = false }}
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
features = {{ plugins = false, apps = false, daemon_auto_start = false, daemon_updates = false }}

[model_providers.lanewise]
name = "Lanewise"
base_url = "{root}/v1"
wire_api = "responses"
"""


class Agent:
    def __init__(self, root, model, folder):
        self.root, self.model = root, model
        self.home, self.project = folder / "home", folder / "project"
        self.home.mkdir()
        self.project.mkdir()

    def completes_a_turn(self, command, variables, tool_call):
        first = f"I should run it.\n</think>\n\n{tool_call}"
        self.model.say(first, f"It printed.\n</think>\n\n{ANSWER}")
        proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), self.root)
        env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "NO_PROXY": "127.0.0.1", **proxies, **variables}
        run = subprocess.run(
            [*command, "Run the command."],
            cwd=self.project,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (run.returncode, ANSWER in run.stdout) == (0, True), run.stdout + run.stderr
        before, after = (self.model.tokenizer.decode(request.prompt) for request in self.model.requests)
        assert after.startswith(before + first)
        assert OUTPUT in after.rpartition("<tool_response>")[2]


@pytest.fixture
def agent(tmp_path):
    with scripted_server(chat_tokenizer(real_template(), markup), CONTEXT) as (client, model):
        yield Agent(str(client.base_url).rstrip("/"), model, tmp_path)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program} on PATH")


@needs("codex")
def test_codex_completes_a_turn_with_a_tool_call(agent):
    (agent.home / "config.toml").write_text(CODEX_CONFIG.format(root=agent.root, context=CONTEXT))
    command = ["codex", "exec", "--skip-git-repo-check"]
    agent.completes_a_turn(command, {"CODEX_HOME": str(agent.home)}, call("exec_command", cmd=COMMAND))


@needs("claude")
def test_claude_code_completes_a_turn_with_a_tool_call(agent):
    variables = {
        "ANTHROPIC_BASE_URL": agent.root,
        "ANTHROPIC_AUTH_TOKEN": "local",
        "ANTHROPIC_MODEL": "script",
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": "script" for size in ("HAIKU", "SONNET", "OPUS")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "ENABLE_TOOL_SEARCH": "false",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
    }
    command = ["claude", "--allowedTools=Bash(echo *)", "--print"]
    agent.completes_a_turn(command, variables, call("Bash", command=COMMAND))


@needs("opencode")
def test_opencode_completes_a_turn_with_a_tool_call(agent):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{agent.root}/v1"},
        "models": {"script": {"limit": {"context": CONTEXT, "output": 32000}}},
    }
    config = {"provider": {"lanewise": provider}, "model": "lanewise/script", "small_model": "lanewise/script"}
    (agent.project / "opencode.json").write_text(json.dumps(config))
    switches = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    variables = {f"OPENCODE_DISABLE_{switch}": "1" for switch in switches}
    command = ["opencode", "run", "--title", "Test"]  # or a request for a title would take the first reply
    agent.completes_a_turn(command, variables, call("bash", command=COMMAND, description="Print a word"))
