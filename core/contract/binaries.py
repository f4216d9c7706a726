"""Reads compiled kernels for gate 6: their shared memory, their spills, and hazards that compilers can leave."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import triton

from lanewise.core.contract import sass
from lanewise.core.contract.cases import Case
from lanewise.core.contract.rigs import Rig, shared_bytes
from lanewise.core.contract.standins import OfflineOps
from lanewise.core.contract.verdicts import Breach
from lanewise.core.kernels.gpu import nvrtc


def compiled(rig: Rig, case: Case) -> list[Any]:
    """Every Triton variant that a case reaches, compiled in parallel. The chip is left with its CUDA launches."""
    ops = rig.ops
    assert isinstance(ops, OfflineOps)
    with ops.compiling():
        case.rehearse(rig)
    ops.chip.binaries.clear()
    ops.chip.cuda_launches.clear()
    case.rehearse(rig)  # finds each variant ready, or raises what its compiler said
    return list({binary.hash: binary for binary in ops.chip.binaries}.values())


def build_launchers(rig: Rig, case: Case) -> None:
    """Fill the caches for the card at hand. Triton would build a C launcher for each signature at its first launch."""
    for binary in compiled(rig, case):
        triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)


def check_launches(rig: Rig, case: Case) -> None:
    assert isinstance(rig.ops, OfflineOps)
    chip, room = rig.ops.chip, (shared_bytes(rig.name), case.stack_bytes(rig))
    if chip.ptx == 90 and not nvrtc.available():
        raise RuntimeError("the CUDA kernels of sm_90 need NVRTC: pip install cuda-bindings nvidia-cuda-nvrtc")
    binaries = [_of_triton(binary) for binary in compiled(rig, case)]
    binaries += [_of_cuda(launch, chip.ptx) for launch in chip.cuda_launches]
    if excesses := [f"{binary.launch} {finding}" for binary in binaries for finding in _findings(binary, *room)]:
        raise Breach("; ".join(dict.fromkeys(excesses)))


@dataclass(frozen=True)
class _Binary:
    launch: str  # in words
    shared_bytes: int
    code: bytes | str  # a cubin, or AMD's assembly
    hopper: bool


def _of_triton(binary: Any) -> _Binary:
    facts, code = binary.metadata, binary.asm["cubin" if "cubin" in binary.asm else "amdgcn"]
    launch = f"{binary.name} ({facts.num_warps} warps, {facts.num_stages} stages)"
    return _Binary(launch, facts.shared, code, facts.target.arch == 90)


def _of_cuda(launch: nvrtc.CudaLaunch, capability: int) -> _Binary:
    settings = ", ".join(f"{name} {value}" for name, value in launch.constants)
    code = nvrtc.compiled(launch.kernel, launch.constants, capability)
    return _Binary(f"{launch.kernel.name} ({settings})", launch.shared_bytes, code, capability == 90)


def _findings(binary: _Binary, most_shared: int, most_stack: int) -> Iterator[str]:
    if binary.shared_bytes > most_shared:
        yield f"needs {binary.shared_bytes} bytes of shared memory, of {most_shared}"
    if (stack := _stack_bytes(binary.code)) > most_stack:
        yield f"spills to a stack of {stack} bytes, of {most_stack}"
    if binary.hopper and binary.shared_bytes:  # a wgmma reads from there, and a copy writes there
        yield from _hazards(binary.code)


@cache
def _hazards(cubin: bytes) -> list[str]:
    listing = _read(cubin, triton.knobs.nvidia.nvdisasm.path, "-c")
    counts = {
        "registers are overwritten that a wgmma has yet to read": len(sass.overwritten_in_flight(listing)),
        "copies have a descriptor that is no pair of registers": sass.misassembled_copies(listing),
    }
    return [f"has a hazard: {count} {hazard}" for hazard, count in counts.items() if count]


@cache
def _stack_bytes(code: bytes | str) -> int:
    if isinstance(code, bytes):
        return _number(r"STACK:(\d+)", _read(code, triton.knobs.nvidia.cuobjdump.path, "-res-usage"))
    return _number(r"\.private_segment_fixed_size:\s+(\d+)", code)


def _number(pattern: str, text: str) -> int:
    (found,) = re.findall(pattern, text)
    return int(found)


def _read(cubin: bytes, *command: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout
