"""CUDA C++ kernels, compiled at run time. NVRTC and its bindings come with torch, so no toolkit is needed."""

import ctypes
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

_OPTIONS = ("--std=c++17", "--fmad=false")  # a product is never fused into a sum, as in the Triton kernels
_PRELUDE = Path(__file__).parent / "hopper" / "ptx.cuh"
_OLDEST = (12, 3)  # of NVRTC
_REMEMBERED = 256  # launch settings, and tensor maps: they are slow to build, and a round's layers have the same ones

Constants = tuple[tuple[str, object], ...]


@dataclass(frozen=True)
class CudaKernel:
    """An entry point and its source. Each set of constants, which reach it as macros, makes a variant."""

    name: str
    source: str = field(repr=False)

    @classmethod
    def read(cls, name: str, package: str, *names: str) -> "CudaKernel":
        """From a package's files of these names, joined in order after the wrappers of PTX instructions."""
        parts = _PRELUDE, *(files(package) / part for part in names)
        return cls(name, "\n".join(part.read_text("utf-8") for part in parts))


@dataclass(frozen=True)
class Boxes:
    """An argument that reaches the kernel as a tensor map: float16 rows, in swizzled boxes of 64 columns."""

    values: Tensor
    rows: int  # of a box

    @property
    def facts(self) -> tuple[int, ...]:
        """All that the map depends on."""
        return self.values.data_ptr(), *self.values.shape, self.values.stride(0), self.rows


@dataclass(frozen=True)
class CudaLaunch:
    kernel: CudaKernel
    constants: Constants
    grid: tuple[int, int, int]
    warps: int
    shared_bytes: int
    arguments: Sequence[Boxes | ctypes.Structure]


@cache
def available() -> bool:
    try:
        from cuda.bindings import nvrtc

        return tuple(_checked(nvrtc.nvrtcVersion())) >= _OLDEST
    except (ImportError, RuntimeError):  # the second if the library itself is not found
        return False


@cache
def compiled(kernel: CudaKernel, constants: Constants, capability: int) -> bytes:
    """A variant's machine code, which is kept on disk beside Triton's."""
    from cuda.bindings import nvrtc

    source = "".join(f"#define {name} {value}\n" for name, value in constants) + kernel.source
    options = (*_OPTIONS, f"--gpu-architecture=sm_{capability}a")
    key = hashlib.sha256(repr((source, options, _checked(nvrtc.nvrtcVersion()))).encode()).hexdigest()
    folder, name = get_cache_manager(key), f"{kernel.name}.cubin"
    if path := folder.get_file(name):
        return Path(path).read_bytes()
    binary = _compile(source, kernel.name, options)
    folder.put(binary, name)
    return binary


def run(launch: CudaLaunch, capability: int, device: int, most_shared: int) -> None:
    """Launch on torch's current stream, so that it may start while the kernel before it still runs."""
    from cuda.bindings import driver

    function = _loaded(launch.kernel, launch.constants, capability, device, most_shared)
    stream = triton.runtime.driver.active.get_current_stream(device)  # torch's own call takes several times as long
    config = _config(launch.grid, launch.warps, launch.shared_bytes, stream)
    arguments = [_tensor_map(*one.facts) if isinstance(one, Boxes) else one for one in launch.arguments]
    addresses = [ctypes.addressof(one) if isinstance(one, ctypes.Structure) else one.getPtr() for one in arguments]
    table = (ctypes.c_void_p * len(addresses))(*addresses)
    _checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(table), 0))


@lru_cache(_REMEMBERED)
def _config(grid: tuple[int, int, int], warps: int, shared_bytes: int, stream: int) -> Any:
    from cuda.bindings import driver

    overlap, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = 32 * warps, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [overlap], 1
    config.hStream = driver.CUstream(stream)
    return config


def _compile(source: str, name: str, options: Sequence[str]) -> bytes:
    from cuda.bindings import nvrtc

    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if failed:
            log = bytes(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC could not compile {name}: {log.decode(errors='replace').strip(chr(0))}")
        binary = bytes(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _loaded(kernel: CudaKernel, constants: Constants, capability: int, device: int, most: int) -> Any:
    """The variant in a device's context, with leave to take all the shared memory that a program can have."""
    from cuda.bindings import driver

    (module,) = _checked(driver.cuModuleLoadData(compiled(kernel, constants, capability)))
    (function,) = _checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
    setting = driver.CUfunction_attribute
    _checked(driver.cuFuncSetAttribute(function, setting.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most))
    _checked(driver.cuFuncSetAttribute(function, setting.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))
    return function


@lru_cache(_REMEMBERED)
def _tensor_map(address: int, rows: int, columns: int, stride: int, box_rows: int) -> Any:
    from cuda.bindings import driver

    wide, narrow = driver.cuuint64_t, driver.cuuint32_t
    (tensor_map,) = _checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            narrow(2),
            address,
            [wide(columns), wide(rows)],
            [wide(2 * stride)],
            [narrow(64), narrow(box_rows)],
            [narrow(1), narrow(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # rows past the last are zeros
        )
    )
    return tensor_map


def _checked(returned: Sequence[Any]) -> Sequence[Any]:
    """The results of a call, which the bindings return after its status."""
    status, *results = returned
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}")
    return results
