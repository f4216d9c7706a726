import gc
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from lanewise import Engine, GenerationError, ModelError, RequestError, SetupError
from lanewise.core.startup import assembly
from tests.families.llama.models import tiny_llama
from tests.support.models import VOCAB, random_tokens, smollm2
from tests.support.scripted_lanes import NEVER_SPEAKS, ScriptedLanes, eventually


@pytest.fixture(scope="module")
def engine(tmp_path_factory, device):
    with Engine(tiny_llama(tmp_path_factory.mktemp("llama")), device=device, context=1024) as engine:
        yield engine


@pytest.fixture
def script(monkeypatch):
    """Engines run a script. This lists their loops."""
    loops = []

    def assemble(options, report):
        loops.append(ScriptedLanes(options, report))
        return loops[-1]

    monkeypatch.setattr("lanewise.engine.serving_loop", assemble)
    monkeypatch.setattr("lanewise.engine.download", lambda options: None)
    return loops


def test_a_reply_is_greedy_by_default_and_follows_the_logits(engine):
    prompt = random_tokens(600)
    reply = engine.generate(prompt, max_tokens=5)
    logits = engine.logits(prompt + reply.token_ids)
    assert (logits.shape, logits.dtype) == ((605, VOCAB), torch.float32)
    assert logits[599:-1].argmax(-1).tolist() == reply.token_ids
    torch.testing.assert_close(torch.tensor(reply.logprobs), logits[599:-1].log_softmax(-1).amax(-1))
    assert (reply.text, reply.finish_reason, reply.rounds + reply.accepted) == ("", "length", 5)


def test_the_reported_seed_repeats_a_reply(engine):
    first = engine.generate([1, 2], temperature=1.0, max_tokens=12)
    assert engine.generate([1, 2], temperature=1.0, max_tokens=12, seed=first.seed).token_ids == first.token_ids


def test_threads_get_the_replies_that_they_would_get_alone(engine):
    def reply(seed):
        made = engine.generate(random_tokens(9, seed), temperature=1.0, seed=seed, max_tokens=12)
        return made.token_ids, made.logprobs

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply, range(4))) == [reply(seed) for seed in range(4)]


@pytest.mark.parametrize("ids", [(1, 2), np.array([1, 2]), list(np.array([1, 2])), torch.tensor([1, 2])])
def test_token_ids_come_in_any_sequence(engine, ids):
    assert torch.equal(engine.logits(ids), engine.logits([1, 2]))


@pytest.mark.parametrize("prompt", ["text", b"bytes", None, [], [VOCAB], [1.0], [[1]]])
def test_a_bad_prompt_is_refused_before_streaming_starts(engine, prompt):
    with pytest.raises(RequestError, match="prompt"):
        engine.stream(prompt)


def test_a_misspelt_control_is_a_type_error(engine):
    with pytest.raises(TypeError, match="temprature"):
        engine.generate([1], temprature=1)


def test_a_missing_model_is_a_model_error(tmp_path):
    with pytest.raises(ModelError, match=r"absent\.gguf"):
        Engine(tmp_path / "absent.gguf")


def test_a_stream_is_the_text_of_the_reply_to_text_or_messages(script):
    with Engine(smollm2()) as engine:
        assert list(engine.stream("one two three", stop="ree")) == ["one", " two", " th"]
        assert engine.generate("one two three", stop="ree").text == "one two th"
        assert engine.generate([{"role": "system", "content": "Hi"}], max_tokens=4).text == "system\nHi"


def test_closing_a_stream_or_pressing_ctrl_c_cancels_the_reply(script):
    with Engine(smollm2()) as engine:
        (lanes,) = script
        pieces = engine.stream("a", max_tokens=None)
        next(pieces)
        pieces.close()
        eventually(lambda: not lanes.busy)

        def interrupt():
            eventually(lambda: lanes.busy)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            engine.generate("a", seed=NEVER_SPEAKS)
        eventually(lambda: not lanes.busy)


def test_an_engine_ends_when_closed_or_dropped(script):
    with Engine(synthetic="script") as engine:
        pass
    with pytest.raises(GenerationError, match="closed"):
        engine.generate([1])
    Engine(synthetic="script")
    assert not any(thread.is_alive() for lanes in script for thread in lanes.threads)


@pytest.fixture
def loaded(monkeypatch):
    """The embedding of each model that is loaded, for as long as it lives. The collector runs only when asked."""
    alive, real = weakref.WeakSet(), assembly.load_network

    def load_network(options, drafter, checkpoint, target, tokenizer):
        alive.add(target.embedding)
        return real(options, drafter, checkpoint, target, tokenizer)

    monkeypatch.setattr(assembly, "load_network", load_network)
    gc.disable()
    yield alive
    gc.enable()


def test_closing_an_engine_frees_its_weights_at_once(tmp_path, device, loaded):
    with Engine(tiny_llama(tmp_path), device=device, context=64):
        assert loaded
    assert not loaded


def test_a_refusal_holds_no_weights_while_the_caller_tries_again(tmp_path, device, loaded):
    with pytest.raises(SetupError, match="--context") as refusal:
        Engine(tiny_llama(tmp_path), device=device, context=10**6)
    assert refusal.value
    assert not loaded


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ({"tensor_parallel": "2"}, "--tensor-parallel must be a whole number, not '2'"),
        ({"context": 64.5}, "--context must be a whole number, not 64.5"),
        ({"gpu_memory": "22"}, "--gpu-memory must be a number, not '22'"),
        ({"no_drafts": "false"}, "--no-drafts must be True or False, not 'false'"),
        ({"target_gpus": 0}, "--target-gpus must be text, not 0"),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused_by_name(argument, cause):
    with pytest.raises(SetupError, match=cause):
        Engine(synthetic="qwen35-0.8b", **argument)


def test_running_a_model_imports_no_web_library_and_needs_no_close(tmp_path):
    program = (
        "import sys, lanewise; e = lanewise.Engine(sys.argv[1], device='cpu'); e.generate([1]); print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program, tiny_llama(tmp_path)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not {"fastapi", "starlette", "uvicorn", "httpx", "transformers"} & set(done.stdout.split())


def test_ctrl_c_while_an_engine_loads_ends_the_loading_and_the_program_cleanly():
    program = textwrap.dedent("""
        import os, signal, torch
        from lanewise.core.client.thread_client import ThreadClient
        from lanewise.core.errors import stop_if_abandoned
        from lanewise.core.options import Options

        def load(options, report):
            os.kill(os.getpid(), signal.SIGINT)
            while True:
                stop_if_abandoned()
                torch.ones(500, 500) @ torch.ones(500, 500)

        try:
            ThreadClient(load, Options("model"))
        except KeyboardInterrupt:
            print("interrupted")
    """)
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "interrupted\n", "")
