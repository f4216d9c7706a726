"""Builds a kernel again from altered source, and has the back end launch that one for a while."""

import atexit
import hashlib
import importlib
import inspect
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from lanewise.core.contract.registry import Control, Kernel


def in_cuda(kernel: Kernel, control: Control) -> bool:
    """Whether the fault is in C++, and not in Python."""
    return kernel.cuda and not control.launcher


def altered_source(kernel: Kernel, control: Control) -> str:
    module = importlib.import_module(kernel.module)
    source: str = getattr(module, kernel.name).source if in_cuda(kernel, control) else inspect.getsource(module)
    if (count := source.count(control.old)) != 1:
        raise LookupError(f"{control.old!r} must occur once in {kernel.module}, but occurs {count} times")
    return source.replace(control.old, control.new)


@contextmanager
def planted(kernel: Kernel, control: Control) -> Iterator[None]:
    """Only the one name is swapped, so the fault cannot be compiled into any other kernel."""
    name = control.launcher or kernel.name
    sound = getattr(importlib.import_module(kernel.module), name)
    if in_cuda(kernel, control):
        faulty = replace(sound, source=altered_source(kernel, control))
    else:
        faulty = getattr(_rebuilt(kernel, control), name)
    package = kernel.module.partition(".")[0]
    with ExitStack() as swaps:
        for path, module in list(sys.modules.items()):
            if path.partition(".")[0] == package and vars(module).get(name) is sound:
                swaps.enter_context(patch.object(module, name, faulty))
        yield


@cache
def _rebuilt(kernel: Kernel, control: Control) -> ModuleType:
    """Both compilers read their source from a file. The name follows from the text, so their caches serve again."""
    source = altered_source(kernel, control)
    path = _folder() / f"control_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    path.write_text(source, encoding="utf-8")
    spec = spec_from_file_location(path.stem, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[path.stem] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def _folder() -> Path:
    folder = tempfile.mkdtemp(prefix="lanewise-controls-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
