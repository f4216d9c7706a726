import json

import pytest

from lanewise.core.text.tokenizer import load_tokenizer
from lanewise.core.weights.source import open_checkpoint
from tests.support.models import FIXTURES, smollm2


@pytest.fixture(scope="session")
def hub():
    """The published tokenizer.json. `AutoTokenizer` would rebuild it as GPT-2's, without the split at digits."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(smollm2())


@pytest.fixture(scope="session")
def from_folder():
    return load_tokenizer(open_checkpoint(str(smollm2())))


@pytest.fixture(scope="session")
def gguf_tokenizer(tmp_path_factory):
    """Writes these `tokenizer.ggml.*` keys to a GGUF, and loads its tokenizer."""
    from gguf import GGUFValueType, GGUFWriter

    def load(chat_template=None, **keys):
        path = tmp_path_factory.mktemp("vocabulary") / "model.gguf"
        writer = GGUFWriter(path, "llama")
        for key, value in keys.items():
            writer.add_key_value(f"tokenizer.ggml.{key}", value, GGUFValueType.get_type(value))
        if chat_template:
            writer.add_chat_template(chat_template)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return load_tokenizer(open_checkpoint(str(path)))

    return load


@pytest.fixture(scope="session")
def smollm2_keys():
    """SmolLM2's tokenizer as a converter would record it."""
    described = json.loads((smollm2() / "tokenizer.json").read_bytes())
    vocabulary, control = described["model"]["vocab"], {token["content"] for token in described["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    return {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": [3 if token in control else 1 for token in tokens],
        "merges": described["model"]["merges"],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "chat_template": json.loads((smollm2() / "tokenizer_config.json").read_bytes())["chat_template"],
    }


@pytest.fixture(scope="session")
def from_gguf(gguf_tokenizer, smollm2_keys):
    return gguf_tokenizer(**smollm2_keys)


@pytest.fixture(params=["from_gguf", "from_folder"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def qwen35():
    if not (path := FIXTURES / "qwen35" / "tiny-qwen35-bf16.gguf").exists():
        pytest.skip("needs the Qwen3.5 fixtures")
    return load_tokenizer(open_checkpoint(str(path)))
