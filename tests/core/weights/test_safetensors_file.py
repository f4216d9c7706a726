import json
import struct

import pytest
import torch

from lanewise.core.family import family_of
from lanewise.core.weights.safetensors_file import INDEX, WEIGHTS, open_safetensors
from tests.support.files import refused, write_safetensors

FIRST = {"a": torch.arange(12.0).view(3, 4), "b": torch.arange(5.0).bfloat16()}
SECOND = {"c": torch.arange(6.0).half().view(2, 1, 3)}


@pytest.fixture
def whole(tmp_path):
    return write_safetensors(tmp_path / "toy", FIRST | SECOND)


@pytest.fixture
def sharded(tmp_path):
    return write_safetensors(tmp_path / "toy", FIRST, SECOND)


def assert_holds_the_tensors(checkpoint):
    assert checkpoint.tensors.keys() == (FIRST | SECOND).keys()
    for name, values in (FIRST | SECOND).items():
        assert torch.equal(checkpoint.floats(name, *values.shape), values.float())


def write_raw(folder, header, data):
    text = json.dumps(header).encode()
    (folder / WEIGHTS).write_bytes(struct.pack("<Q", len(text)) + text + data)


def test_a_folder_and_its_file_are_the_same_model(whole):
    for checkpoint in map(open_safetensors, (whole, whole / WEIGHTS)):
        assert (checkpoint.name, checkpoint.dialect, checkpoint.architecture) == ("toy", "hf", "toy")
        assert checkpoint.folder == whole
        assert_holds_the_tensors(checkpoint)


def test_a_file_with_a_name_of_its_own_names_the_model(whole):
    assert open_safetensors((whole / WEIGHTS).rename(whole / "tuned.safetensors")).name == "tuned"


def test_the_folder_or_any_shard_opens_a_sharded_model(sharded):
    for path in (sharded, *sharded.glob("*.safetensors")):
        assert_holds_the_tensors(open_safetensors(path))


@pytest.mark.parametrize("shift", range(4))
def test_values_need_not_be_aligned(whole, shift):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [shift, shift + 8]}
    write_raw(whole, {"a": entry}, bytes(shift) + struct.pack("<2f", 1.5, -2))
    stored = open_safetensors(whole).matrix("a", 2)
    assert stored.data.data_ptr() % 4 == 0
    assert stored.data.view(torch.float32).tolist() == [[1.5, -2]]


def test_a_missing_shard_is_named(sharded):
    (sharded / "model-00002-of-00002.safetensors").unlink()
    with refused("the shard model-00002-of-00002.safetensors is missing"):
        open_safetensors(sharded)


@pytest.mark.parametrize("file", ["../other.safetensors", "sub/other.safetensors", 7])
def test_an_index_cannot_reach_outside_its_folder(sharded, file):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"a": file}}))
    with refused("must name files in its own folder"):
        open_safetensors(sharded)


def test_a_file_cut_anywhere_is_refused(whole):
    data = (whole / WEIGHTS).read_bytes()
    for length in range(1, len(data)):
        (whole / WEIGHTS).write_bytes(data[:length])
        with refused("cut short"):
            open_safetensors(whole)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dtype": "F7"}, "unknown type F7"),
        ({"shape": [3]}, "do not agree"),
        ({"shape": [-1, -2]}, "do not agree"),
        ({"shape": "2"}, "do not agree"),
        ({"data_offsets": [-8, 0]}, "do not agree"),
        ({"data_offsets": [2**50, 2**50 + 8]}, "the tensor a ends at"),
    ],
)
def test_a_damaged_entry_is_refused_by_its_cause(whole, change, cause):
    write_raw(whole, {"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | change}, bytes(8))
    with refused(cause):
        open_safetensors(whole)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "JSON is damaged"),
        ("[" * 100_000, "JSON is damaged"),
        ("[]", "not an object"),
        ("{}", "model_type is missing"),
        ('{"quantization_config": {"quant_method": "hqq"}}', r"quantised safetensors \(hqq\) are not supported"),
    ],
    ids=["cut", "deep", "list", "empty", "quantised"],
)
def test_a_bad_config_is_refused_by_its_cause(whole, text, cause):
    (whole / "config.json").write_text(text)
    with refused(cause):
        open_safetensors(whole)


def test_weights_without_a_config_open_but_are_no_model(whole):
    (whole / "config.json").unlink()
    checkpoint = open_safetensors(whole)
    assert torch.equal(checkpoint.floats("a", 3, 4), FIRST["a"])
    with refused("needs a config.json"):
        family_of(checkpoint)


def test_an_unsupported_type_is_named_once_its_tensor_is_wanted(tmp_path):
    checkpoint = open_safetensors(write_safetensors(tmp_path, {"a": torch.zeros(4, dtype=torch.int8)}))
    with refused("a has the unsupported type I8"):
        checkpoint.matrix("a", 4)
