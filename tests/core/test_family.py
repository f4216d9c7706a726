import random
import subprocess
import sys
from importlib.metadata import EntryPoint

import pytest
import torch

from lanewise.core import family
from lanewise.core.errors import ModelError
from lanewise.core.family import families, family_of, open_synthetic
from lanewise.core.weights.source import open_checkpoint
from tests.families.llama.models import tiny_llama
from tests.families.qwen35.models import tiny_qwen35
from tests.support.files import edited, load, refused, write_gguf, write_safetensors

ODD_VALUES = (None, 0, 1, -1, 3, 2**31 - 1, 2**64, 1e30, 0.5, float("nan"), True, "x\n", [], [1, "a"], [[]], {"a": 1})
ODD_BYTES = (b"\0", b"\1", b"\n", b"\x0c", b"\xff", b"\xff\xff\xff\x7f", bytes(4), b"\xff" * 8)


@pytest.fixture(scope="module", params=[tiny_llama, tiny_qwen35])
def gguf_path(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("tiny"), gguf=True, quant="Q4_0")


@pytest.fixture(autouse=True)
def one_thread():
    """Over thousands of tiny loads on a busy machine, torch's threads mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a module known under the families' entry-point group."""

    def install(module, source):
        (tmp_path / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(family, "entry_points", lambda group: [EntryPoint(module, module, group)])
        families.cache_clear()

    yield install
    families.cache_clear()


def loads(open_model):
    """Whether a model loads. The only other outcome allowed is a refusal of one line."""
    try:
        load(open_model())
    except ModelError as error:
        message = str(error)
    else:
        return True
    assert message.isprintable()
    return False


def test_finding_the_families_imports_no_back_end():
    script = "import sys; from lanewise.core.family import families; print(*[f.name for f in families()], *sys.modules)"
    names = set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )
    assert {"llama", "qwen35"} <= names
    assert not {"numba", "triton", "transformers"} & names


def test_an_unknown_architecture_is_refused_with_the_supported_ones(tmp_path):
    with refused(r"the architecture toy is not supported \(supported: .*llama, .*qwen35"):
        family_of(open_checkpoint(str(write_gguf(tmp_path / "a.gguf"))))
    with refused(r"the architecture toy is not supported \(supported: .*mistral, .*qwen3_5"):
        family_of(open_checkpoint(str(write_safetensors(tmp_path / "b", {"a": torch.ones(1)}))))


def test_an_unknown_synthetic_model_is_refused_with_the_available_ones():
    with refused("toy: no such synthetic model .*qwen35-27b"):
        open_synthetic("toy", torch.device("cpu"))


def test_another_package_adds_a_family_through_an_entry_point(install, tmp_path):
    install("toy_family", "from lanewise.core.family import Family\nFAMILY = Family('toys', ('toy',), (), print)")
    assert family_of(open_checkpoint(str(write_gguf(tmp_path / "a.gguf")))).name == "toys"


def test_a_broken_package_is_reported_and_leaves_the_other_families(install, caplog):
    install("broken_family", "import a_module_that_is_not_there")
    assert "llama" in [found.name for found in families()]
    assert "broken_family" in caplog.text


@pytest.mark.parametrize("dialect", ["gguf", "hf"])
def test_a_model_with_any_odd_setting_loads_or_is_refused_in_one_line(gguf_path, dialect):
    path = gguf_path if dialect == "gguf" else gguf_path.parent
    keys = open_checkpoint(str(path)).metadata
    outcomes = {loads(lambda k=key, v=value: edited(path, {k: v})) for key in keys for value in ODD_VALUES}
    assert outcomes == {True, False}


@pytest.mark.parametrize("dialect", ["gguf", "hf"])
def test_a_model_with_a_mutated_header_loads_or_is_refused_in_one_line(gguf_path, dialect):
    path = gguf_path if dialect == "gguf" else gguf_path.with_name("model.safetensors")
    header_bytes = min(extent.start for extent in open_checkpoint(str(path)).extents.values())
    chance, outcomes = random.Random(0), set()
    with path.open("r+b", buffering=0) as file:
        header = file.read(header_bytes + 8)
        for _ in range(500):
            for _ in range(chance.randint(1, 2)):
                file.seek(int(header_bytes * chance.random() ** 2))  # the settings come first
                file.write(chance.choice([*ODD_BYTES, chance.randbytes(1), str(chance.randrange(10)).encode()]))
            try:
                outcomes.add(loads(lambda: open_checkpoint(str(path))))
            finally:
                file.seek(0)
                file.write(header)
    assert False in outcomes
