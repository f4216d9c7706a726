"""Reads compiled kernels for gate 6: their shared memory, their spills, and a hazard that Triton can leave in them."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from functools import cache
from typing import Any

import triton

from lanewise.core.contract import sass
from lanewise.core.contract.cases import Case
from lanewise.core.contract.rigs import Rig, shared_bytes
from lanewise.core.contract.standins import OfflineOps
from lanewise.core.contract.verdicts import Breach


def compiled(rig: Rig, case: Case) -> list[Any]:
    """Every variant that a case reaches, compiled in parallel."""
    ops = rig.ops
    assert isinstance(ops, OfflineOps)
    with ops.compiling():
        case.rehearse(rig)
    ops.chip.binaries.clear()
    case.rehearse(rig)  # finds each variant ready, or raises what its compiler said
    return list({binary.hash: binary for binary in ops.chip.binaries}.values())


def build_launchers(rig: Rig, case: Case) -> None:
    """Fill the caches for the card at hand. Triton would build a C launcher for each signature at its first launch."""
    for binary in compiled(rig, case):
        triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)


def check_launches(rig: Rig, case: Case) -> None:
    room = shared_bytes(rig.name), case.stack_bytes(rig)
    if excesses := [excess for binary in compiled(rig, case) for excess in _excesses(binary, *room)]:
        raise Breach("; ".join(dict.fromkeys(excesses)))


@cache
def _excesses(binary: Any, most_shared: int, most_stack: int) -> list[str]:
    launch = f"{binary.name} ({binary.metadata.num_warps} warps, {binary.metadata.num_stages} stages)"
    return [f"{launch} {excess}" for excess in _findings(binary, most_shared, most_stack)]


def _findings(binary: Any, most_shared: int, most_stack: int) -> Iterator[str]:
    if binary.metadata.shared > most_shared:
        yield f"needs {binary.metadata.shared} bytes of shared memory, of {most_shared}"
    if (stack := _stack_bytes(binary)) > most_stack:
        yield f"spills to a stack of {stack} bytes, of {most_stack}"
    if binary.metadata.target.arch == 90 and binary.metadata.shared:  # a wgmma reads from there; PTX may not be kept
        listing = _read(binary, triton.knobs.nvidia.nvdisasm.path, "-c")
        if registers := sass.overwritten_in_flight(listing):
            yield f"overwrites {len(registers)} registers that a wgmma has yet to read"


def _stack_bytes(binary: Any) -> int:
    if "cubin" in binary.asm:
        return _number(r"STACK:(\d+)", _read(binary, triton.knobs.nvidia.cuobjdump.path, "-res-usage"))
    return _number(r"\.private_segment_fixed_size:\s+(\d+)", binary.asm["amdgcn"])


def _number(pattern: str, text: str) -> int:
    (found,) = re.findall(pattern, text)
    return int(found)


def _read(binary: Any, *command: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout
