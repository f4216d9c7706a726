"""Other servers' flags and variables, and short names, as far as the settings that they give."""

import random
import re
import shlex
import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from lanewise import Engine
from lanewise.commands.foreign.table import FLAGS, TABLES, VARIABLES
from lanewise.commands.foreign.translation import Command, WrongFlag, translate
from lanewise.commands.serve import KEY, OTHERS_KEYS
from lanewise.core.errors import SetupError
from lanewise.core.family import families
from lanewise.core.messages.summary import Summary
from lanewise.core.options import Options
from lanewise.core.startup.steering_options import SteeringOptions
from lanewise.server.listener import listen
from tests.support.mutation import CASES, assert_works_or_refuses, scrambled

DOCS = Path(__file__).resolve().parents[2] / "docs"
DEFAULTS = asdict(Options("")) | {"host": "127.0.0.1", "port": 8080, "name": "its own", "keys": (), "cors": ()}
SUMMARY = Summary("its own", "none", "cpu", 0, 0, 0, (), 0, 0, 0, 0, 0)
QWEN = "unsloth/Qwen3.6-27B-GGUF/Qwen3.6-27B-Q4_K_M.gguf"


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in (*VARIABLES, KEY, *OTHERS_KEYS):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def launch(lanewise, monkeypatch):
    """Runs `serve` or `run` with nothing behind it. Returns the settings that are not the default, and stderr."""
    seen = {}

    def load(options, *rest):
        seen.update(asdict(options))
        return nullcontext(SimpleNamespace(summary=SUMMARY, prepare=prepare))

    def prepare(chat, controls):
        seen.update({"messages": [message["content"] for message in chat.messages]})
        seen.update({name: value for name, value in controls.items() if value})

    def listen_anywhere(host, port):
        seen.update(host=host, port=port)
        return listen("127.0.0.1", 0)

    def access(keys, cors, hosts, loopback):
        seen.update(keys=keys, cors=cors)
        return SimpleNamespace(open_to_network=False)

    def web_server(host, access, limits):
        seen.update(name=host.summary.name)
        return SimpleNamespace(serve_until_stopped=lambda listener: None)

    monkeypatch.setattr(sys.modules["lanewise.commands.serve"], "_load", load)
    monkeypatch.setattr(sys.modules["lanewise.commands.run"], "load", load)
    monkeypatch.setattr(sys.modules["lanewise.commands.run"], "print_reply", lambda host, request: None)
    monkeypatch.setattr("lanewise.server.listener.listen", listen_anywhere)
    monkeypatch.setattr("lanewise.server.web.WebServer", web_server)
    monkeypatch.setattr("lanewise.server.access.Access", access)
    monkeypatch.setattr("lanewise.server.log.log_to_stderr", lambda: SimpleNamespace(info=print))

    def call(line, **variables):
        seen.clear()
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        status, _, errors = lanewise(*shlex.split(line))
        assert bool(status) != bool(seen), errors
        return {name: value for name, value in seen.items() if value != DEFAULTS.get(name)} or status, errors

    return call


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        (
            "serve --target Qwen3.6-27B-Q4_K_M.gguf --draft draft/model.safetensors --budget 22 "
            "--max-ctx 16384 --port 8080",
            {"target": "Qwen3.6-27B-Q4_K_M.gguf", "drafter": "draft/model.safetensors", "budget": 22, "context": 16384},
        ),
        (
            "serve --target laguna-xs2-Q4_K_M.gguf --max-ctx 16384 --port 8000",
            {"target": "laguna-xs2-Q4_K_M.gguf", "context": 16384, "port": 8000},
        ),
        (
            "serve --target T.gguf --draft D --max-ctx 8192 --budget 16 --fa-window 0 --prefill-compression auto "
            "--prefill-threshold 4096 --prefill-keep-ratio 0.05 --prefill-drafter Qwen3-0.6B-BF16.gguf",
            {"target": "T.gguf", "drafter": "D", "context": 8192, "budget": 16, "prefill_compression": "auto"}
            | {"prefill_threshold": 4096, "prefill_drafter": "Qwen3-0.6B-BF16.gguf"},
        ),
        (
            "serve a --target-gpus=0,1 --target-layer-split=1,3 --draft-gpu=0",
            {"target": "a", "target_gpus": "0,1", "target_layer_split": "1,3", "draft_gpu": "0"},
        ),
        (
            "run a --ctk q8_0 --ctv q4_0 --prompt hello",
            {"target": "a", "cache_type_k": "q8_0", "cache_type_v": "q4_0", "messages": ["hello"], "parallel": 1},
        ),
        (
            "serve a --target-devices cuda:0,hip:1 --draft-device auto:1 --spark-vram 14.5",
            {"target": "a", "target_gpus": "cuda:0,cuda:1", "draft_gpu": "cuda:1", "gpu_memory": 14.5},
        ),
        (
            "serve a --kv-tq3 -ctk Q8_0 --pflash on --prefill-drafter b",
            {"target": "a", "cache_type_k": "q8_0", "cache_type_v": "tq3_0"}
            | {"prefill_compression": "auto", "prefill_drafter": "b"},
        ),
        (
            "serve 'my models/a.gguf' --ddtree-budget=9 --draft-swa 512 --model-name luce --max-concurrency 3",
            {"target": "my models/a.gguf", "budget": 9, "drafter_window": 512, "name": "luce", "parallel": 3},
        ),
        (
            "serve -m a -c 4096 --cors --mtp b --kv-disk-dir c --kv-disk-space-mb 7 --cpu",
            {"target": "a", "context": 4096, "cors": ["*"], "drafter": "b", "device": "cpu"}
            | {"kv_cache_dir": "c", "kv_cache_budget": 7},
        ),
        (
            "serve a --cors http://b --learn --learn-gib 1.5 --target-device hip:01",
            {"target": "a", "cors": ["http://b"], "device": "cuda:1"}
            | {"kv_cache_dir": "~/.cache/lanewise/prefixes", "kv_cache_budget": 1536},
        ),
        (
            "serve -m a --dir-steering-file b --dir-steering-ffn -1 --dir-steering-attn 0.5",
            {"target": "a", "dir_steering_file": "b", "dir_steering_ffn": -1, "dir_steering_attn": 0.5},
        ),
        (
            "serve -m a --control-vector b,c --control-vector-layer-range 3 -1 --control-vector-scaled d:-2 --glp e",
            {"target": "a", "control_vector": "b,c,e", "control_vector_scaled": "d:-2"}
            | {"control_vector_layer_range": "3,-1"},
        ),
        ("serve a --glp-alpha -2 --glp b,c", {"target": "a", "control_vector_scaled": '"b,c:-2"'}),
        ("serve a --learn-dir b --learn", {"target": "a", "kv_cache_dir": "b"}),
        ("serve a --prefix-cache-slots 0 --no-dspark", {"target": "a", "no_prefix_cache": True, "no_drafts": True}),
        (
            "serve a --temp 0.5 --top-k 7 --repeat-penalty 1.1 --enable-thinking --reasoning-effort low -t 3",
            {"target": "a", "temperature": 0.5, "top_k": 7, "repetition_penalty": 1.1, "threads": 3}
            | {"thinking": True, "reasoning_effort": "low"},
        ),
        ("serve a --nothink --threads 2", {"target": "a", "thinking": False, "threads": 2}),
        ("serve a --enable-thinking False", {"target": "a", "thinking": False}),
        ("serve a --no-thinking", {"target": "a", "thinking": False}),
        ("serve a --context 5 --ctx 6", {"target": "a", "context": 6}),
        (
            "run -m a -sys --daemon -p '--ctx=1 wie spät?' -n 3 --temp 0.5",
            {"target": "a", "messages": ["--daemon", "--ctx=1 wie spät?"], "max_tokens": 3, "temperature": 0.5}
            | {"parallel": 1},
        ),
        ("run a --system -c --prompt -h", {"target": "a", "messages": ["-c", "-h"], "parallel": 1}),
    ],
)
def test_their_spellings_give_our_settings(launch, line, settings):
    assert launch(line) == (settings, "")


@pytest.mark.parametrize(
    ("line", "settings", "needless"),
    [
        (
            "-m a.gguf -c 8192 -ngl 99 --jinja -fa on -np 4 -a mine,other -b 2048 -n -1 --host 0.0.0.0",
            {"target": "a.gguf", "context": 8192, "parallel": 4, "name": "mine", "host": "0.0.0.0"},
            ["-ngl 99", "--jinja", "-fa on", "-b 2048", "-n -1"],
        ),
        (
            "-hf org/repo:Q8_0 --ctx-size 0 -fa -ngl 0 -md b --draft 16 --threads -1 --seed -1",
            {"target": "org/repo:Q8_0", "device": "cpu", "drafter": "b"},
            ["--ctx-size 0", "-fa", "--draft 16", "--threads -1", "--seed -1"],
        ),
        ("-hff b.gguf -hf org/repo -mg 1", {"target": "org/repo/b.gguf", "device": "cuda:1"}, []),
        ("a -ts 3,0,1 -mg 0", {"target": "a", "target_gpus": "0,2", "target_layer_split": "3,1"}, ["-mg 0"]),
        (
            "a --device CUDA1,CUDA0 -ts 1,2",
            {"target": "a", "target_gpus": "cuda:1,cuda:0", "target_layer_split": "1,2"},
            [],
        ),
        ("""a --chat-template-kwargs '{"enable_thinking": false}'""", {"target": "a", "thinking": False}, []),
        ("a --name mine --alias other", {"target": "a", "name": "mine"}, ["--alias other"]),
        (
            "org/repo --max-model-len 32K --served-model-name x y --gpu-memory-utilization 0.9 -tp 2 --dtype auto",
            {"target": "org/repo", "context": 32768, "name": "x", "tensor_parallel": 2},
            ["--gpu-memory-utilization 0.9", "--dtype auto"],
        ),
        (
            "--model=a --max_model_len=4k --max-num-seqs 3 -pp 2 --enable-auto-tool-choice --tool-call-parser hermes",
            {"target": "a", "context": 4000, "parallel": 3, "target_gpus": "0,1"},
            ["--enable-auto-tool-choice", "--tool-call-parser hermes"],
        ),
    ],
)
def test_the_usual_lines_of_llama_server_and_vllm_work(launch, line, settings, needless):
    found, notes = launch(f"serve {line}")
    assert (found, re.findall("note: (.*) has no effect: .+\n", notes)) == (settings, needless)


@pytest.mark.parametrize(
    ("flags", "ours"),
    [
        ("--gpu-memory-utilization 0.3", "--gpu-memory"),
        ("--data-parallel-size 2", "--replicas"),
        ("--kv-cache-dtype fp8", "--cache-type-k"),
        ("--speculative-config {}", "--drafter"),
        ("--chat-template chatml", "--chat-template-file"),
        ("""--chat-template-kwargs '{"tone": 1}'""", "--thinking"),
        ("--max-model-len long", "--context"),
        ("-hft secret", "HF_TOKEN"),
    ],
)
def test_what_is_said_otherwise_here_is_refused_with_our_way(launch, flags, ours):
    status, error = launch(f"serve a {flags}")
    assert (status, ours in error.partition(" (")[2], "secret" in error) == (1, True, False)


def test_an_alias_is_no_obstacle_to_a_command_without_clients(launch):
    assert launch("run a --alias b -p c")[1] == "note: --alias b has no effect: `run` has no --name\n"


@pytest.mark.parametrize(
    ("line", "cause"), [("serve a -hfv b", "there is no flag -hfv;"), ("-m a", "`lanewise serve -m ...`")]
)
def test_a_flag_that_the_parser_would_misread_is_named(launch, line, cause):
    status, error = launch(line)
    assert (status, cause in error) == (2, True)


def test_no_spelling_has_two_meanings():
    assert sum(len(spellings.split()) for table in TABLES for spellings in table) == len(FLAGS)


def test_a_line_with_plumbing_still_places_target_and_drafter(launch):
    settings, notes = launch("serve a --target-gpu 1 --draft-gpu 0 --target-cache-slots 2 --port 8000 --daemon")
    assert settings == {"target": "a", "device": "cuda:1", "draft_gpu": "0", "parallel": 2, "port": 8000}
    assert notes.startswith("note: --daemon has no effect")


def test_replicas_take_one_gpu_each(launch):
    status, error = launch("serve a --replicas 2 --target-gpus 0,1")
    assert (status, error.startswith("error: on Ray, the cluster picks the GPUs")) == (1, True)


def test_what_has_no_effect_gets_a_note_each(launch):
    needless = ["--daemon", "--mtp", "--spark", "--kvflash off", "--parallel auto", "--target-layer-split"]
    settings, notes = launch(f"serve a {' '.join(needless)} --target-gpu 1")
    assert settings == {"target": "a", "device": "cuda:1"}
    assert re.findall("note: (.*) has no effect: .+\n", notes) == needless


@pytest.mark.parametrize(
    ("line", "refused"),
    [
        ("serve a --prefill-curve 1:0.5 2:0.2 --kvflash auto", ["--prefill-curve 1:0.5 2:0.2", "--kvflash auto"]),
        ("serve a --target-devices cuda:0,metal", ["--target-devices cuda:0,metal"]),
        ("serve a -n 1 --loop-guard --enable-thinking maybe", ["-n 1", "--loop-guard", "--enable-thinking maybe"]),
        ("bench a --temp 1", ["--temp 1"]),
        ("serve a --glp-alpha 2", ["--glp-alpha 2"]),
        ("serve a --daemon=yes --learn-gib lots --max-ctx", ["--daemon yes", "--learn-gib lots", "--max-ctx"]),
    ],
)
def test_all_that_cannot_be_honoured_is_named_in_one_line(launch, line, refused):
    status, errors = launch(line)
    (error,) = errors.splitlines()
    assert (status, re.findall(r"(?:^error: cannot honour |\); )(.*?) \(", error)) == (1, refused)


def test_variables_stand_in_for_flags_and_say_so(launch):
    settings, notes = launch("serve", DFLASH_TARGET="a", LUCE_DRAFT="b", DFLASH_TARGET_GPU="1", DFLASH_DRAFT_GPU="1")
    assert settings == {"target": "a", "drafter": "b", "device": "cuda:1", "draft_gpu": "cuda:1"}
    assert "note: LUCE_DRAFT gives --drafter b\n" in notes


@pytest.mark.parametrize(
    ("flags", "name"), [("b", "target"), ("-m b", "target"), ("--target=b", "target"), ("--synthetic b", "synthetic")]
)
def test_a_flag_overrides_a_variable(launch, flags, name):
    settings, notes = launch(f"serve {flags}", DFLASH_TARGET="a")
    assert ({key: value for key, value in settings.items() if value}, notes) == ({name: "b"}, "")


def test_the_more_particular_setting_of_the_cache_wins(launch):
    def types(line):
        settings, _ = launch(line, DFLASH27B_KV_K="q4_0", DFLASH27B_KV_TQ3="1", DFLASH27B_KV_Q4="0")
        return settings["cache_type_k"], settings["cache_type_v"]

    assert types("serve a") == ("q4_0", "tq3_0")
    assert types("serve a --ctv f16") == ("q4_0", "f16")
    assert types("serve a --cache-type-k f16") == ("f16", "tq3_0")


def test_a_split_overrides_the_variable_for_one_gpu(launch):
    assert launch("serve a --target-gpus 0,1", DFLASH_TARGET_GPU="0") == ({"target": "a", "target_gpus": "0,1"}, "")


def test_a_variable_can_be_refused(launch):
    status, error = launch("serve a", DFLASH_EXPERT_BUDGET_MB="9")
    assert (status, error.startswith("error: cannot honour DFLASH_EXPERT_BUDGET_MB=9 (")) == (1, True)


def test_a_variable_for_another_command_only_gets_a_note(launch):
    note = "note: DFLASH_DEFAULT_MAX_TOKENS=9 has no effect: `serve` has no --max-tokens\n"
    assert launch("serve a", DFLASH_DEFAULT_MAX_TOKENS="9") == ({"target": "a"}, note)


@pytest.mark.parametrize("flags", ["--no-such-flag", "--drafter", "--device", "--no-drafts=1"])
def test_a_wrong_flag_is_still_the_parsers_to_refuse(launch, flags):
    assert launch(f"serve {flags}", DFLASH_TARGET="a")[0] == 2


def test_a_key_file_gives_its_keys(launch):
    Path("my keys").write_text("# the team\r\none\r\n\r\n two \r\n", "utf-16", newline="")
    assert launch("serve a --api-key-file 'my keys'") == ({"target": "a", "keys": ["one", "two"]}, "")


@pytest.mark.parametrize("name", ["empty", "missing"])
def test_a_key_file_without_keys_does_not_leave_the_server_open(launch, name):
    Path("empty").write_text("# none yet\n")
    status, error = launch(f"serve a --api-key-file {name}")
    assert (status, error.startswith(f"error: cannot honour --api-key-file {name} (")) == (1, True)


@pytest.mark.parametrize("name", ["", " ", "a\nb"])
def test_a_name_must_be_printable(launch, name):
    assert launch(f"serve a --name '{name}'") == (1, f"error: --name must be printable text, not {name!r}\n")


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("", {"drafter": "z-lab/Qwen3.6-27B-DFlash"}),
        ("--draft mine", {"drafter": "mine"}),
        ("--no-drafts", {"no_drafts": True}),
    ],
)
def test_a_short_name_brings_a_target_with_its_drafter(launch, flags, settings):
    assert launch(f"serve --target Qwen3.6-27B {flags}") == ({"target": QWEN} | settings, "")


def test_a_folder_comes_before_a_short_name(launch):
    Path("qwen3.6-27b").mkdir()
    assert launch("serve qwen3.6-27b") == ({"target": "qwen3.6-27b"}, "")


def test_the_engine_takes_short_names(monkeypatch):
    opened = []

    def client(assemble, options):
        opened.append(options.target)
        return SimpleNamespace(close=lambda: None)

    monkeypatch.setattr("lanewise.engine.ThreadClient", client)
    monkeypatch.setattr("lanewise.engine.download", lambda options: None)
    Engine("qwen3.6-27b").close()
    assert opened == [QWEN]


def test_help_shows_only_our_spellings(lanewise):
    status, text, _ = lanewise("serve", "--ctk", "q4_0", "--help")
    shown = set(re.findall(r"--[a-z][\w-]*", re.sub(r"\x1b\[[0-9;]*m", "", text)))
    shared = {"--cors", "--parallel", "--drafter-bits", "--target-layer-split", "--chat-template-file", "--temperature"}
    shared |= {"--top-p", "--top-k", "--min-p", "--thinking", "--no-thinking", "--reasoning-effort"}
    shared |= {"--device", "--threads", "--max-model-len"}  # the last as an example of theirs
    assert (status, shown & FLAGS.keys()) == (0, shared)


@pytest.mark.parametrize("command", ["serve", "chat", "bench"])
def test_help_starts_with_the_common_flags_and_gives_a_switch_no_value(lanewise, command):
    text = re.sub(r"\x1b\[[0-9;]*m", "", lanewise(command, "--help")[1])
    assert re.findall(r"^. (--[\w-]+)", text, re.MULTILINE)[:4] == ["--target", "--drafter", "--context", "--device"]
    assert "bool" not in (text + lanewise("--help")[1]).lower()


def test_the_docs_list_every_spelling_and_short_name():
    listed = set(
        re.findall(r"`([\w-]+)[ `]", (DOCS / "commands.md").read_text("utf-8").partition("## Other servers")[2])
    )
    assert {name for name in (*FLAGS, *VARIABLES) if not name.startswith("LUCE_")} - listed == set()
    models = (DOCS / "models.md").read_text("utf-8")
    for family in families():
        for name, model in family.published.items():
            assert f"| `{name}` | `{model.target}` | {f'`{model.drafter}`' if model.drafter else 'none'} |" in models


def test_the_keys_in_other_servers_variables_guard_the_server_unless_it_has_its_own(launch):
    assert launch("serve -m a.gguf", LLAMA_API_KEY="a,b")[0]["keys"] == ("a", "b")
    assert launch("serve -m a.gguf", VLLM_API_KEY="c,d")[0]["keys"] == ("c,d",)
    assert launch("serve -m a.gguf", LANEWISE_API_KEY="e")[0]["keys"] == ["e"]


@pytest.mark.parametrize("empty", ["", " \n"])
def test_an_empty_key_does_not_open_the_server_to_the_network(lanewise, monkeypatch, empty):
    monkeypatch.setattr("lanewise.server.access.is_loopback", lambda address: False)
    monkeypatch.setattr("lanewise.server.log.log_to_stderr", lambda: SimpleNamespace(info=print))
    monkeypatch.setenv(KEY, empty)
    status, _, errors = lanewise("serve", "--target", "a.gguf", "--port", "0")
    assert (status, "LANEWISE_API_KEY is empty" in errors) == (1, True)


VALUES = ["0", "1", "-1", "3,1", "0.9", "32K", "on", "cuda:1", "CUDA0,CUDA1", "a.gguf:2", "org/repo:Q4", "~/a", "~a/b"]
VALUES += ['{"thinking": true}', "9" * 300, "é" * 200, "--", "-c", "", "a=b", "."]


def odd_value(rng):
    """A command line holds no NUL, and no surrogate but those that stand for bytes."""
    value = rng.choice([value := rng.choice(VALUES), scrambled(value, rng, ',:/."')])
    return value.replace("\0", "").replace("\ud83d", "\udcff")


def test_any_line_is_translated_or_refused():
    def attempt(line):
        try:
            translate(serve, *line)
        except (SetupError, WrongFlag) as error:
            raise SetupError(" ".join(str(error).splitlines())) from None  # as the command prints it

    def line():
        pairs = [(rng.choice(flags), odd_value(rng)) for _ in range(rng.randint(1, 3))]
        words = [word for pair in pairs for word in rng.choice([pair, pair, pair[:1], ["=".join(pair)]])]
        return words, {rng.choice([*VARIABLES]): odd_value(rng)} if rng.random() < 0.2 else {}

    rng, flags = random.Random(0), [*FLAGS]
    serve = Command("serve", dict.fromkeys(["--target", "--device", "--context", "--api-key", "--drafter"], True))
    assert_works_or_refuses(attempt, (line() for _ in range(CASES * 20)))


def test_any_flags_for_steering_are_read_or_refused():
    rng, names = random.Random(0), ["control_vector", "control_vector_scaled", "control_vector_layer_range"]
    given = ({name: odd_value(rng) for name in rng.sample(names, rng.randint(1, 2))} for _ in range(CASES))
    assert_works_or_refuses(lambda flags: SteeringOptions.of(Options("a.gguf", **flags)), given)


def test_a_path_that_leads_to_no_file_is_refused(launch):
    rng = random.Random(0)
    for flag in ("--prompt-file", "--chat-template-file", "--image"):
        for path in ("~nobody-at-all/a", "é" * 200, ".", *(odd_value(rng) for _ in range(CASES // 100))):
            status, errors = launch(shlex.join(["run", "-m", "a.gguf", f"{flag}={path}".replace("\udcff", "")]))
            assert status in (1, 2), errors
