"""What a machine that cannot use its GPU or its processor is told."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from lanewise.core.errors import SetupError
from lanewise.core.kernels import devices, obstacles
from lanewise.core.kernels.devices import usable_device

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020). Please update\nyour GPU driver."
NODE = {"dev/nvidia0": ""}


def on_bus(vendor, kind="0x030200"):
    return {"sys/bus/pci/devices/0/vendor": vendor + "\n", "sys/bus/pci/devices/0/class": kind}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """By default, all is in order for one GPU."""

    def make(gpus=1, cuda="13.0", card=(9, 0), complaint=None, files=(), lacks="", **variables):
        def count():
            if complaint:
                warnings.warn(complaint, stacklevel=1)
            return gpus

        def capability(index):
            if isinstance(card, str):
                raise RuntimeError(card)
            return card

        for name, text in (dict(files) | ({} if lacks == "headers" else {"Python.h": ""})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        spec = SimpleNamespace(util=SimpleNamespace(find_spec=lambda name: None if name == lacks else name))
        monkeypatch.setattr(torch.cuda, "device_count", count)
        monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(obstacles, "_ROOT", tmp_path)
        monkeypatch.setattr(obstacles, "os", SimpleNamespace(environ=variables))
        monkeypatch.setattr(obstacles, "importlib", spec)
        monkeypatch.setattr(obstacles.shutil, "which", lambda name: name == "gcc" != lacks)
        monkeypatch.setattr(obstacles.sysconfig, "get_path", lambda *_: tmp_path)
        devices._warn_once.cache_clear()

    return make


@pytest.mark.parametrize(
    ("state", "line"),
    [
        ({"card": TOO_OLD}, "driver is too old .* needs CUDA 13.0; update the driver"),
        ({"gpus": 0, "complaint": f"CUDA initialization: {TOO_OLD}"}, "driver is too old"),
        ({"card": "Error 803: unsupported display driver"}, r"does not start \(Error 803.*nvidia-smi"),
        ({"lacks": "gcc"}, "needs a C compiler.* install gcc"),
        ({"CC": "icc"}, "CC='icc' names none"),
        ({"lacks": "headers"}, r"install python3\.\d+-dev"),
        ({"lacks": "triton"}, "pip install triton"),
        ({"gpus": 0, "cuda": None, "files": NODE}, "not built for this machine's NVIDIA GPU; install its CUDA build"),
        ({"gpus": 0, "files": NODE}, "install the driver with its libraries, or .* --gpus all"),
        ({"gpus": 0, "files": NODE, "CUDA_VISIBLE_DEVICES": "7"}, "CUDA_VISIBLE_DEVICES='7' leaves torch no GPU"),
    ],
)
def test_a_gpu_that_could_work_is_refused_in_one_line_with_the_cure(machine, caplog, state, line):
    machine(**state)
    for device, ending in (("auto", "--device cpu$"), ("cuda", "")):
        with pytest.raises(SetupError, match=f"{line}.*{ending}") as caught:
            usable_device(device, "--device")
        assert str(caught.value).isprintable()
    assert (usable_device("cpu", "--device").type, caplog.messages) == ("cpu", [])


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"card": (7, 5)}, "compute capability is 7.5"),
        ({"gpus": 0, "files": on_bus("0x10de")}, "--gpus all"),
        ({"gpus": 0, "cuda": None, "files": on_bus("0x1002")}, "AMD GPU; install its ROCm build"),
    ],
)
def test_a_gpu_that_may_not_be_meant_for_this_is_passed_over_aloud(machine, caplog, state, words):
    machine(**state)
    assert [usable_device("auto", "--device").type for _ in range(2)] == ["cpu", "cpu"]
    (warning,) = caplog.messages
    assert warning.startswith("Warning: running on the CPU")
    assert words in warning


@pytest.mark.parametrize(
    ("state", "chosen"),
    [
        ({}, "cuda"),
        ({"gpus": 0}, "cpu"),
        ({"gpus": 0, "files": on_bus("0x10de", "0x060400")}, "cpu"),
        ({"gpus": 0, "files": NODE, "CUDA_VISIBLE_DEVICES": ""}, "cpu"),
    ],
)
def test_nothing_is_said_where_nothing_is_amiss(machine, caplog, state, chosen):
    machine(**state)
    assert (usable_device("auto", "--device").type, caplog.messages) == (chosen, [])


def test_only_the_cpu_of_an_x86_machine_needs_f16c(machine, monkeypatch):
    machine()
    monkeypatch.setattr("lanewise.core.kernels.cpu.host.has_feature", lambda name: name != "f16c")
    monkeypatch.setattr(devices.platform, "machine", lambda: "x86_64")
    with pytest.raises(SetupError, match=r"lacks F16C.*set the CPU type to host"):
        usable_device("cpu", "--device")
    assert usable_device("auto", "--device").type == "cuda"
    monkeypatch.setattr(devices.platform, "machine", lambda: "aarch64")
    assert usable_device("cpu", "--device").type == "cpu"
