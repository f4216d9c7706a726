import gc
import os
import signal
import tempfile
from unittest.mock import patch

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        choices=["cpu", "cuda", "interpreter"],
        help="the back end under test; interpreter runs the GPU kernels on the CPU, and only tests marked for it",
    )
    parser.addoption("--sweep", action="store_true", help="judge every case of the kernel contract, not a sample")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored
    cache = tempfile.TemporaryDirectory()  # keeps the costs of test models out of the user's cache
    config.add_cleanup(cache.cleanup)
    os.environ["LANEWISE_CACHE_DIR"] = cache.name
    config.addinivalue_line("markers", "interpreter: small enough for Triton's interpreter, and not about bits")
    config.addinivalue_line("markers", "gpu: runs only with --device cuda")
    if config.getoption("--device") == "interpreter":
        os.environ["TRITON_INTERPRET"] = "1"  # read as Triton is imported


def pytest_collection_modifyitems(config, items):
    device = config.getoption("--device")

    def runs(item):
        if device == "interpreter":
            return item.get_closest_marker("interpreter")
        return device == "cuda" or not item.get_closest_marker("gpu")

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Closing an engine collects garbage, which would walk all that the libraries and earlier tests have made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _quick_calibration():
    """A start times only what is indispensable. No test judges those times, and calibration has tests of its own."""
    from lanewise.core.lanes import calibration
    from lanewise.core.startup import assembly

    def calibrate(*arguments):
        with patch.object(calibration, "_PATIENCE_S", 0):
            return calibration.calibrate(*arguments)

    with patch.object(assembly, "calibrate", calibrate):
        yield


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def ops(device):
    if device == "interpreter":
        from lanewise.core.contract.standins import interpreted_ops

        return interpreted_ops()
    from lanewise.core.kernels.devices import ops_for

    return ops_for(device)
