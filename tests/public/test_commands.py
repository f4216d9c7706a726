import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from lanewise.server.listener import listen
from tests.families.llama.models import tiny_llama
from tests.support.models import smollm2
from tests.support.scripted_lanes import ScriptedLanes

TEXT = "Grüße\nund 你好"


@pytest.fixture(scope="module")
def lanes():
    from lanewise.core.options import Options

    return ScriptedLanes(Options(str(smollm2())), lambda line: None)


@pytest.fixture
def scripted(lanewise, lanes, monkeypatch):
    """The command on a scripted model. Returns the prompts that the model saw, spelled out, and the outcome."""
    monkeypatch.setattr("lanewise.core.startup.assembly._assemble", lambda *_, **__: (lanes, None))

    def call(command, *arguments, **streams):
        lanes.requests.clear()
        outcome = lanewise(command, "--target", "script", "--max-tokens", 2, *arguments, **streams)
        prompts = [[lanes.tokenizer.piece(token) or b"|" for token in request.prompt] for request in lanes.requests]
        return [b"".join(pieces).decode() for pieces in prompts], outcome

    return call


def test_the_version_is_the_projects(lanewise):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert lanewise("--version") == (0, f"lanewise {project['version']}\n", "")


@pytest.mark.parametrize(("typed", "offered"), [("ve", "verify"), ("serve --drafter-b", "--drafter-bits")])
def test_a_shell_completes_commands_and_flags(lanewise, monkeypatch, typed, offered):
    monkeypatch.setenv("_LANEWISE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"lanewise {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert lanewise() == (0, offered + "\n", "")


def test_run_prints_only_the_reply(scripted):
    assert scripted("run", "--raw", "--prompt", "one two three") == (["one two three"], (0, "one two\n", ""))


@pytest.mark.parametrize("flag", ["--prompt", "--prompt-file"])
def test_piped_input_follows_the_prompt(scripted, tmp_path, flag):
    (path := tmp_path / "prompt.txt").write_text("Summarise:\n")
    prompts, _ = scripted("run", "--raw", flag, "Summarise:" if flag == "--prompt" else path, stdin=b"a\r\nb\n")
    assert prompts == ["Summarise:\n\na\nb"]


def test_run_uses_the_chat_template_by_default(scripted):
    prompts, _ = scripted("run", "--system", "Be brief", "--prompt", "Hi")
    assert prompts == ["|system\nBe brief|\n|user\nHi|\n|assistant\n"]


@pytest.mark.parametrize("command", ["run", "chat"])
def test_sampling_flags_reach_the_model(scripted, lanes, command):
    values = {"seed": 3, "temperature": 0.5, "top_k": 4, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2}
    values |= {"presence_penalty": 0.3, "frequency_penalty": 0.4}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]
    scripted(command, *flags, "--stop", "x", "--stop", "y", stdin=b"Hi")
    (request,) = lanes.requests
    assert {name: getattr(request.sampling, name) for name in values} == values
    assert request.stop == ("x", "y")


@pytest.mark.parametrize(
    ("encoding", "mark", "newline"),
    [
        *(("utf-8", "", newline) for newline in ("\n", "\r\n", "\r")),
        *((f"utf-{form}", "\ufeff", "\r\n") for form in (8, "16-le", "16-be", "32-le")),
    ],
)
def test_a_prompt_reads_the_same_however_it_was_saved(scripted, tmp_path, encoding, mark, newline):
    data = (mark + TEXT + "\n").replace("\n", newline).encode(encoding)
    (path := tmp_path / "prompt.txt").write_bytes(data)
    assert scripted("run", "--raw", "--prompt-file", path)[0] == scripted("run", "--raw", stdin=data)[0] == [TEXT]


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        ([], b"", "empty"),
        ([], "Grüße".encode("cp1252"), "not UTF-8 at byte 2"),
        ([], b"Hello\0\0", "holds NUL characters"),
        (["--prompt-file", "absent.txt"], b"", "absent.txt"),
        (["--prompt", "a", "--prompt-file", "b"], b"", "not both"),
        (["--prompt", "a", "--top-p", "2"], b"", "top_p"),
        (["--prompt", "a", "--raw", "--system", "b"], b"", "--raw"),
        (["--prompt", "a", "--synthetic", "too"], b"", "one model"),
    ],
)
def test_a_mistake_is_one_line_and_a_failing_status(scripted, arguments, stdin, cause):
    _, (status, out, err) = scripted("run", *arguments, stdin=stdin)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


def test_chat_remembers_until_cleared_and_outlives_a_turn_that_is_too_long(scripted):
    typed = f"one\n\n{'1' * 5000}\nwrong\n/undo\ntwo\n/help\n/clear\nthree\n/exit\nfour\n"
    prompts, (status, _, err) = scripted("chat", "--system", "S", stdin=typed.encode())
    assert prompts == [
        "|system\nS|\n|user\none|\n|assistant\n",
        "|system\nS|\n|user\none|\n|assistant\nsystem|\n|user\nwrong|\n|assistant\n",
        "|system\nS|\n|user\none|\n|assistant\nsystem|\n|user\ntwo|\n|assistant\n",
        "|system\nS|\n|user\nthree|\n|assistant\n",
    ]
    assert status == 0
    assert "too long" in err


def test_info_shows_the_types_and_the_memory_plan(lanewise, tmp_path):
    path = tiny_llama(tmp_path, gguf=True, quant="Q8_0")
    status, out, _ = lanewise("info", "--target", path, "--device", "cpu", "--context", 256)
    assert status == 0
    assert all(fact in out for fact in ("GGUF", "llama", "Q8_0", "256 tokens", "Memory on cpu", "workspace"))
    assert "Round costs in ms" in out


def test_serve_reports_a_busy_port_before_it_looks_at_the_model(lanewise):
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        outcome = lanewise("serve", "--target", "absent.gguf", "--port", port)
    assert outcome == (1, "", f"error: port {port} on 127.0.0.1 is in use; choose another with --port\n")


def test_serve_reports_a_truncated_model_in_one_line(tmp_path):
    path = tiny_llama(tmp_path, gguf=True)
    path.write_bytes(path.read_bytes()[:-1000])
    command = [sys.executable, "-m", "lanewise", "serve", "--target", path, "--port", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert path.name in done.stderr


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lanewise", "--help"], capture_output=True, text=True
    )
    assert "serve" in done.stdout
    assert not {"torch", "numba", "numpy", "fastapi"} & set(done.stderr.split())


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
@pytest.mark.parametrize("arguments", [["serve", "--port", "0"], ["run", "--prompt", "Hi"]], ids=lambda line: line[0])
def test_ctrl_c_while_a_model_loads_ends_the_command_quietly(arguments):
    command = [sys.executable, "-m", "lanewise", *arguments, "--target", smollm2(), "--device", "cpu"]
    terminal = os.environ | {"FORCE_COLOR": "1"}  # or `run` shows no progress
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=terminal, start_new_session=True) as process:
        assert "Loading" in process.stderr.readline()
        os.killpg(process.pid, signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 130, rest
    assert "Traceback" not in rest
