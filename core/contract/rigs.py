"""Where kernels are judged: on a device, in Triton's interpreter, or only compiled for a named chip."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch

from lanewise.core.errors import SetupError
from lanewise.core.kernels.devices import ops_for
from lanewise.core.kernels.ops import Ops

CHIPS = ("sm_86", "sm_90", "sm_120", "gfx1151")  # that every kernel must fit

_NVIDIA_KB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


@dataclass(frozen=True)
class Rig:
    device: str | None  # cpu, cuda or interpreter; None if nothing runs
    chip: str | None = None

    @property
    def name(self) -> str:
        return self.device or str(self.chip)

    @property
    def kind(self) -> Literal["cpu", "gpu"]:
        return "cpu" if self.device == "cpu" else "gpu"

    @property
    def halves(self) -> bool:
        """Whether operands and caches are rounded to float16."""
        return self.kind == "gpu"

    @property
    def slow(self) -> bool:
        """Whether cases must be cut down to finish in time."""
        return self.kind == "cpu"

    @property
    def interpreted(self) -> bool:
        return self.device == "interpreter"

    @property
    def ops(self) -> Ops:
        return _ops(self)

    @property
    def row_counts(self) -> tuple[int, ...]:
        """The most rows, then counts on both sides of every tile's edge. The first four already differ in tile."""
        if self.interpreted:
            return 18, 3
        if self.slow:
            return 53, 1, 2, 4, 3, 5, 6, 7, 13, 24
        return tuple(dict.fromkeys((2053, 3, 17, 65, *self.ops.warm_rows, 15, 33, 63, 129)))

    def settle(self) -> None:
        """Kernels read weights and layouts before they await the launch before them, so those must have landed."""
        if self.device == "cuda":
            torch.cuda.synchronize()


def rig_for(device: str) -> Rig:
    if device not in ("cpu", "cuda", "interpreter"):
        raise SetupError(f"--device must be cpu, cuda or interpreter, not {device!r}")
    if device != "cuda":
        return Rig(device)
    card = torch.cuda.get_device_properties(ops_for(device).device)
    return Rig(device, card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}")


def shared_bytes(chip: str) -> int:
    """The most shared memory that one program can have."""
    if re.fullmatch(r"gfx\d{2,3}[0-9a-f]", chip):
        return (160 if chip == "gfx950" else 64) << 10
    if (match := re.fullmatch(r"sm_(\d+)", chip)) and int(match[1]) in _NVIDIA_KB:
        return _NVIDIA_KB[int(match[1])] << 10
    known = ", ".join(f"sm_{capability}" for capability in _NVIDIA_KB)
    raise SetupError(f"--chips does not know {chip!r} (known: {known}, and AMD's names such as gfx1151)")


@cache
def _ops(rig: Rig) -> Ops:
    if rig.device == "cpu":
        return ops_for("cpu")
    from lanewise.core.contract.standins import EagerOps, OfflineOps, interpreted_ops

    if rig.interpreted:
        return interpreted_ops()
    return EagerOps(ops_for("cuda").device) if rig.device else OfflineOps(rig.name, shared_bytes(rig.name))
