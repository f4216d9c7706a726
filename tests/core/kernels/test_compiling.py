"""Compiling on several threads, for a chip that need not be there."""

import ast
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

triton = pytest.importorskip("triton")


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """A back end whose kernels are in no cache yet."""
    from lanewise.core.contract.standins import OfflineOps
    from lanewise.core.kernels.gpu import rows

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    rows.plain.device_caches.pop("sm_86", None)
    return OfflineOps("sm_86", 99 << 10)


def test_no_two_threads_parse_kernels_at_once(offline, monkeypatch):
    from lanewise.core.kernels.gpu import rows

    with offline.compiling():
        pass
    parse, together, met = ast.parse, threading.Barrier(2), []

    def parse_beside_another(source):
        try:
            met.append(together.wait(timeout=0.5))
        except threading.BrokenBarrierError:
            together.reset()
        return parse(source)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as threads:
        patch.setattr(ast, "parse", parse_beside_another)
        trees = list(threads.map(lambda kernel: kernel.parse(), (rows.plain, triton.language.sum)))
    assert [tree.body[0].name for tree in trees] == ["plain", "sum"]
    assert not met


def test_a_kernel_that_failed_on_a_thread_is_compiled_again(offline, monkeypatch):
    from triton.compiler import ASTSource

    make_ir, failures = ASTSource.make_ir, []

    def fail_on_threads(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            failures.append(SystemError("AST constructor recursion depth mismatch"))
            raise failures[-1]
        return make_ir(*args, **kwargs)

    monkeypatch.setattr(ASTSource, "make_ir", fail_on_threads)
    with offline.compiling():
        offline.operand(torch.zeros(1, 128))
    offline.operand(torch.zeros(1, 128))
    assert failures
    assert offline.chip.binaries[-1].asm["cubin"]


def test_a_kernel_that_cannot_be_compiled_raises_at_its_launch(offline, monkeypatch):
    from triton.compiler import ASTSource

    def fail(*args, **kwargs):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr(ASTSource, "make_ir", fail)
    with offline.compiling():
        offline.operand(torch.zeros(1, 128))
    with pytest.raises(RuntimeError, match="no such instruction"):
        offline.operand(torch.zeros(1, 128))
