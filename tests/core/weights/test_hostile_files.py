"""A damaged or hostile model costs one line and little memory, and none of it is ever run."""

import json
import pickle
import shutil
import struct
import subprocess
import sys

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from lanewise import Engine
from lanewise.core.errors import ModelError, RequestError
from lanewise.core.text.chat import Chat
from lanewise.core.text.prompts.prompt import encode_prompt
from lanewise.core.text.tokenizer import load_tokenizer
from tests.families.llama.models import tiny_llama
from tests.support.convert import finish
from tests.support.files import edited, refused

# Runs `lanewise run` on each file in turn, once the process may grow by 512 MiB at most.
CAPPED = """
import contextlib, io, json, resource, sys
import psutil
import lanewise.core.startup.assembly, lanewise.core.kernels.cpu
from lanewise.commands import main

cap = psutil.Process().memory_info().data + (512 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for path in sys.argv[1:]:
    sys.argv = ["lanewise", "run", "--device", "cpu", "--prompt", "a", "--target", path]
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            main()
        except BaseException as ending:
            print(json.dumps([repr(ending), stderr.getvalue()]))
"""
CAUSES = {
    "cut-short.gguf": "cut short",
    "many-tensors.gguf": "claims 1,099,511,627,776 tensors",
    "long-key.gguf": "claims to run on to byte",
    "long-array.gguf": "claims 1,099,511,627,776 items",
    "many-strings.gguf": "items in b",
    "far-offset.gguf": "the tensor blk.0.attn_q.weight ends at",
    "unknown-type.gguf": "unknown type 999",
    "unknown-tensor.gguf": "blk.0.attn_z.weight cannot be used",
    "many-layers.gguf": "claims 2,000,000,000 layers",
    "lone-00001-of-99999.gguf": "the shard lone-00002-of-99999.gguf is missing",
    "long-token.gguf": "a token has 1,000,000 characters",
    "long-header": "not a safetensors file",
    "many-items": "more than 2,097,152 items",
    "far-token": "a token has the id 4,000,000,000",
}
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": ["a", "b", "ab", "<s>"],
    "tokenizer.ggml.token_type": [1, 1, 1, 3],
    "tokenizer.ggml.scores": [0.0, 0.0, -1.0, 0.0],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": 3,
    "tokenizer.ggml.eos_token_id": 3,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
}
SCALARS = (
    st.integers(-2, 5),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.booleans(),
    st.text("ab <s>\n", max_size=3),
)
VALUES = st.one_of(
    *SCALARS, st.just("llama"), *(st.lists(kind, min_size=4, max_size=4) for kind in SCALARS), st.just([])
)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("sound"), gguf=True)


@pytest.fixture
def folder(sound, tmp_path):
    return copy_folder(sound, tmp_path / "model")


@pytest.fixture(scope="module")
def outcomes(sound, tmp_path_factory):
    root = tmp_path_factory.mktemp("hostile")
    write_ggufs(sound.read_bytes(), root)
    write_folders(sound, root)
    command = [sys.executable, "-c", CAPPED, *(str(root / name) for name in CAUSES)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout.splitlines()
    shutil.rmtree(root)
    return dict(zip(CAUSES, map(json.loads, lines), strict=True))


def copy_folder(sound, folder):
    return shutil.copytree(sound.parent, folder, ignore=shutil.ignore_patterns("*.gguf"))


def write_ggufs(data, root):
    def patched(after, skip, code, value):
        changed = bytearray(data)
        struct.pack_into(f"<{code}", changed, data.index(after) + len(after) + skip, value)
        return changed

    def strings(key, count, body=b""):
        return struct.pack("<Q1sIIQ", 1, key, 9, 8, count) + body

    query, no_tensors, most = b"blk.0.attn_q.weight", b"GGUF" + struct.pack("<IQQ", 3, 0, 2), 1 << 22
    files = {
        "cut-short.gguf": data[: len(data) // 2],
        "many-tensors.gguf": patched(b"GGUF", 4, "Q", 2**40),
        "long-key.gguf": patched(b"GGUF", 20, "Q", 2**40),
        "long-array.gguf": no_tensors + strings(b"a", 2**40),
        "many-strings.gguf": no_tensors + strings(b"a", most, struct.pack("<Q2s", 2, b"ab") * most) + strings(b"b", 1),
        "far-offset.gguf": patched(query, 24, "Q", 2**50),
        "unknown-type.gguf": patched(query, 20, "I", 999),
        "unknown-tensor.gguf": data.replace(query, b"blk.0.attn_z.weight"),
        "many-layers.gguf": patched(b"llama.block_count", 4, "I", 2_000_000_000),
        "lone-00001-of-99999.gguf": data,
    }
    for name, content in files.items():
        (root / name).write_bytes(content)

    writer = gguf.GGUFWriter(root / "long-token.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["a" * 1_000_000])
    writer.add_token_scores([0.0])
    finish(writer)


def write_folders(sound, root):
    lists = b'{"a":[' + b"[]," * 10_000_000 + b"[]]}"
    files = {
        "long-header/model.safetensors": struct.pack("<Q", 2**40),
        "many-items/model.safetensors": struct.pack("<Q", len(lists)) + lists,
        "far-token/tokenizer.json": letters().replace('"b":1', '"b":4000000000').encode(),
    }
    for name, content in files.items():
        copy_folder(sound, (root / name).parent)
        (root / name).write_bytes(content)


def letters():
    return Tokenizer(models.BPE({"a": 0, "b": 1}, [])).to_str()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize("name", CAUSES)
def test_a_hostile_file_is_refused_in_one_line_under_a_memory_cap(outcomes, name):
    ending, stderr = outcomes[name]
    (line,) = stderr.splitlines() or [ending]
    assert (ending, line[:7]) == ("SystemExit(1)", "error: ")
    assert CAUSES[name] in line


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from(["gpt2", "llama"]),
    changes=st.dictionaries(st.sampled_from(list(TOKENIZER)), VALUES, max_size=2),
)
def test_a_tokenizer_with_any_odd_keys_works_or_is_refused_in_one_line(sound, kind, changes):
    try:
        tokenizer = load_tokenizer(edited(sound, TOKENIZER | {"tokenizer.ggml.model": kind} | changes))
        tokens = [*encode_prompt(tokenizer, "ab"), *encode_prompt(tokenizer, Chat([{"role": "user", "content": "ab"}]))]
    except (ModelError, RequestError) as error:
        message = str(error)
    else:
        message = repr([tokenizer.piece(token) for token in tokens])
    assert message.isprintable()


class Payload:
    def __init__(self, witness):
        self.witness = witness

    def __reduce__(self):
        return open, (str(self.witness), "w")


def test_code_that_a_folder_names_is_never_imported_or_unpickled(folder, tmp_path):
    witness, config = tmp_path / "witness", json.loads((folder / "config.json").read_text())
    classes = {"auto_map": dict.fromkeys(["AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"], "custom.Custom")}
    (folder / "custom.py").write_text(f"open({str(witness)!r}, 'w')")
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Payload(witness)))
    (folder / "config.json").write_text(json.dumps(config | classes))
    (folder / "tokenizer_config.json").write_text(json.dumps(classes | {"tokenizer_class": "Custom"}))
    (folder / "tokenizer.json").write_text(letters())
    with Engine(str(folder), device="cpu", context=16, parallel=1) as engine:
        assert engine.generate("ab", max_tokens=1).token_ids

    (folder / "model.safetensors").unlink()
    for target in (folder, folder / "pytorch_model.bin"):
        with refused("safetensors|not a GGUF"):
            Engine(str(target), device="cpu")
    assert not witness.exists()


def test_a_chat_template_cannot_reach_python(sound, tmp_path):
    witness = tmp_path / "witness"
    template = "{{ raise_exception.__globals__.__builtins__.open(" + repr(str(witness)) + ", 'w') }}"
    tokenizer = load_tokenizer(edited(sound, TOKENIZER | {"tokenizer.chat_template": template}))
    with pytest.raises(RequestError, match="unsafe"):
        encode_prompt(tokenizer, Chat([{"role": "user", "content": "ab"}]))
    assert not witness.exists()
