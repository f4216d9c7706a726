"""Which kernels a model launches, found without running or compiling any."""

import sys
from importlib.util import find_spec
from unittest.mock import patch

import torch

from lanewise.core.contract.checks import contract_of
from lanewise.core.family import families
from lanewise.core.lanes.runner import Runner
from lanewise.core.memory.plan import limits_for
from lanewise.core.model import Stage
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.weights.source import open_checkpoint


def registered(contract, kind):
    return {(kernel.module, kernel.name) for operation in contract.operations for kernel in operation.kernels(kind)}


def launched_by(path, kind, **options):
    """In rounds of every width, by the target, its drafter and their pools.

    A kernel that a function makes goes by that function's name.
    """
    functions = []
    ops, watching = (_watched_cpu if kind == "cpu" else _watched_gpu)(lambda function, *_: functions.append(function))
    ops.free_bytes = lambda: 1 << 40
    with watching, patch("lanewise.core.startup.placement.ops_for", lambda device, flag: ops):
        assemble(Options(str(path), context=3, parallel=2, no_prefix_cache=True, **options))  # too short to calibrate
    launched = {(function.__module__, function.__qualname__.partition(".")[0]) for function in functions}
    return launched | ({_home(kernel) for kernel in ops.chip.cuda_kernels} if kind == "gpu" else set())


def _home(kernel):
    """The module and the name of a CUDA C++ kernel."""
    modules = [(name, vars(module)) for name, module in list(sys.modules.items()) if name.startswith("lanewise.")]
    return next(name for name, members in modules if members.get(kernel.name) is kernel), kernel.name


def assert_launches_are_registered(family, path, **options):
    contract = contract_of(next(known for known in families() if known.name == family))
    for kind in ("cpu", "gpu") if find_spec("triton") else ("cpu",):
        launched = launched_by(path, kind, **options)
        assert launched
        assert launched - registered(contract, kind) == set()


def variants_by_rows(family, path, counts, context=512):
    """For a round of each row count, the GPU's kernels with all that Triton would compile them again for."""
    variants, launches = {}, []
    ops, watching = _watched_gpu(lambda *launch: launches.append(launch))
    with watching:
        stage = Stage.whole(family.load(open_checkpoint(str(path)), ops))
        runner = Runner([stage], limits_for([ops], 2, context, 8))
        for rows in counts:
            launches.clear()
            runner._forward(runner.graph_runner._batch(rows, rows).layout)
            variants[rows] = {
                (function.__name__, options["num_warps"], *map(_trait, kernel.params, arguments))
                for function, kernel, arguments, options in launches
            }
    return variants


def _trait(parameter, value):
    if parameter.is_constexpr or value is None:
        return parameter.name, str(value)
    if isinstance(value, torch.Tensor):
        return parameter.name, value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, int) and not parameter.do_not_specialize:
        return parameter.name, value == 1, value % 16 == 0
    return parameter.name


def _watched_cpu(note):
    from lanewise.core.kernels.cpu import CpuOps
    from lanewise.core.kernels.cpu.kernel import Kernel

    class Idle(CpuOps):
        def launch(self, launch):
            pass

        def record(self, work):
            return work(), work

    return Idle(threads=1), patch.object(Kernel, "__call__", lambda kernel, *arguments: note(kernel._body))


def _watched_gpu(note):
    from lanewise.core.contract.standins import EagerOps
    from lanewise.core.kernels.gpu.launch import Chip

    def run(chip, kernel, grid, arguments, options):
        note(kernel.fn, kernel, arguments, options)

    hopper = Chip(ptx=90, processors=132, shared_bytes=227 << 10)  # the chip that uses the most kernels
    hopper.cuda_kernels = set()
    hopper._run_cuda = lambda launch: hopper.cuda_kernels.add(launch.kernel)
    return EagerOps(torch.device("cpu"), hopper), patch.object(Chip, "_run", run)
