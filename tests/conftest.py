import os
import signal
import tempfile

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        choices=["cpu", "cuda", "interpreter"],
        help="the back end under test; interpreter runs the GPU kernels on the CPU, and only tests marked for it",
    )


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
