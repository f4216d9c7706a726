import struct

import gguf
import numpy as np
import pytest
import torch

from lanewise.core.weights.formats import F16, F32
from lanewise.core.weights.gguf_file import open_gguf
from tests.support.files import refused, write_gguf

TENSORS = {
    "first": np.arange(96, dtype=np.float32).reshape(3, 32),
    "second": np.arange(64, dtype=np.float16).reshape(2, 4, 8),
    "third": np.arange(8, dtype=np.float32),
}
SECOND = len(b"second")  # from its name to the rest of its entry: 3 axes, then its type and offset
AXES, SHAPE, TYPE, OFFSET = SECOND, SECOND + 4, SECOND + 28, SECOND + 32


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "toy.gguf", TENSORS, lambda writer: writer.add_array("toy.words", ["a", "bc"]))


@pytest.fixture
def shards(tmp_path):
    write_gguf(tmp_path / "toy.gguf", TENSORS, split_max_tensors=1)
    return sorted(tmp_path.iterdir())


def patch(path, after, skip, code, value):
    data = bytearray(path.read_bytes())
    struct.pack_into(f"<{code}", data, data.index(after) + skip, value)
    path.write_bytes(data)


def assert_holds_the_tensors(checkpoint):
    assert checkpoint.tensors.keys() == TENSORS.keys()
    for name, values in TENSORS.items():
        assert torch.equal(checkpoint.floats(name, *values.shape), torch.from_numpy(values).float())


def test_a_file_gives_back_its_tensors(path):
    checkpoint = open_gguf(path)
    assert (checkpoint.name, checkpoint.dialect, checkpoint.architecture) == ("toy", "gguf", "toy")
    assert [info.format for info in checkpoint.tensors.values()] == [F32, F16, F32]
    assert checkpoint.nbytes == sum(values.nbytes for values in TENSORS.values())
    assert_holds_the_tensors(checkpoint)


def test_every_type_of_value_comes_back_as_plain_python(tmp_path):
    values = {"uint8": 255, "int8": -128, "uint16": 65535, "int16": -2, "uint32": 2**32 - 1, "int32": -3}
    values |= {"uint64": 2**64 - 1, "int64": -(2**63), "float32": 0.5, "float64": 0.1, "bool": True, "string": "世界"}
    arrays = {"texts": ["", "Ġé"], "numbers": [1, -2], "floats": [0.25], "flags": [True, False]}

    def add(writer):
        for kind, value in values.items():
            getattr(writer, f"add_{kind}")(kind, value)
        for key, items in arrays.items():
            writer.add_array(key, items)

    metadata = open_gguf(write_gguf(tmp_path / "toy.gguf", add=add)).metadata
    assert repr(metadata) == repr({"general.architecture": "toy"} | values | arrays)


def test_a_file_may_set_its_own_alignment(tmp_path):
    assert_holds_the_tensors(open_gguf(write_gguf(tmp_path / "a.gguf", TENSORS, lambda w: w.add_custom_alignment(256))))


def large_header(path, tokens):
    def string(text):
        return struct.pack("<Q", len(text)) + text.encode()

    strings = struct.pack("<IIQ", 9, 8, len(tokens)) + b"".join(map(string, tokens))
    types = struct.pack("<IIQ", 9, 5, len(tokens)) + bytes(4 * len(tokens))
    keys = {"general.architecture": b"\10\0\0\0" + string("toy"), "tokens": strings, "merges": strings, "types": types}
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 4) + b"".join(string(key) + keys[key] for key in keys))
    return path


def test_the_header_of_a_250_000_token_model_is_read_whole(tmp_path):
    tokens = [f"token{index}" for index in range(250_000)]
    metadata = open_gguf(large_header(tmp_path / "large.gguf", tokens)).metadata
    assert metadata["tokens"] == metadata["merges"] == tokens


def test_any_shard_opens_the_whole_model(shards):
    assert len(shards) == 3
    for shard in shards:
        assert open_gguf(shard).name == "toy"
        assert_holds_the_tensors(open_gguf(shard))


def test_a_missing_shard_is_named(shards):
    shards[1].unlink()
    with refused("the shard toy-00002-of-00003.gguf is missing"):
        open_gguf(shards[0])


def test_a_renamed_shard_is_not_taken_for_a_whole_model(shards):
    with refused("shard 1 of 3, so its name must end in -00001-of-00003.gguf"):
        open_gguf(shards[0].rename(shards[0].with_name("toy.gguf")))


def test_a_file_cut_anywhere_is_refused(path):
    whole = path.read_bytes()
    for length in range(4, len(whole)):
        path.write_bytes(whole[:length])
        with refused("cut short"):
            open_gguf(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"<html>", "not a GGUF"), (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer")],
)
def test_other_files_are_told_apart(path, content, cause):
    path.write_bytes(content)
    with refused(cause):
        open_gguf(path)


@pytest.mark.parametrize(
    ("after", "skip", "code", "value", "cause"),
    [
        (b"GGUF", 4, "I", 1, "GGUF version 1 is not supported"),
        (b"GGUF", 4, "I", 3 << 24, "big-endian"),
        (b"GGUF", 8, "Q", 2**40, "claims 1,099,511,627,776 tensors"),
        (b"GGUF", 16, "Q", 2**40, "claims 1,099,511,627,776 keys"),
        (b"GGUF", 24, "Q", 2**63, "claims to run on to byte"),
        (b"toy.words", 9, "I", 77, "toy.words has the unknown type 77"),
        (b"toy.words", 17, "Q", 2**40, "items in toy.words"),
        (b"general.architecture", 0, "B", 0, "general.architecture is missing"),
        (b"second", AXES, "I", 2**31, "axes for the tensor second"),
        (b"second", SHAPE, "Q", 2**60, "the tensor second ends at"),
        (b"second", TYPE, "I", 999, "second has the unknown type 999"),
        (b"second", TYPE, "I", 12, "not whole Q4_K blocks"),
        (b"second", OFFSET, "Q", 2**50, "the tensor second ends at"),
        (b"second", OFFSET, "Q", 32, "the tensors first and second overlap"),
        (b"second", OFFSET, "Q", 385, "alignment"),
        (b"third", 0, "5s", b"first", "first appears twice"),
    ],
)
def test_a_damaged_header_is_refused_by_its_cause(path, after, skip, code, value, cause):
    patch(path, after, skip, code, value)
    with refused(cause):
        open_gguf(path)


def test_an_unsupported_type_is_named_once_its_tensor_is_wanted(path):
    patch(path, b"first", len(b"first") + 20, "I", gguf.GGMLQuantizationType.Q8_1)
    checkpoint = open_gguf(path)
    with refused(r"first has the unsupported type Q8_1 \(supported: F32, F16"):
        checkpoint.matrix("first", 3, 32)


def test_a_tensor_that_is_missing_or_of_another_shape_is_refused(path):
    with refused("toy: the tensor fourth is missing"):
        open_gguf(path).matrix("fourth", 8)
    with refused(r"first has the shape \[3, 32\], but should have \[32, 3\]"):
        open_gguf(path).matrix("first", 32, 3)


def test_floats_can_be_changed_without_touching_the_file(path):
    checkpoint = open_gguf(path)
    checkpoint.floats("first", 3, 32).zero_()
    assert_holds_the_tensors(checkpoint)
