"""Which devices the options name for the target's layers and for the drafter."""

import math
import re
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from lanewise.core.errors import SetupError
from lanewise.core.kernels.devices import ops_for, usable_device
from lanewise.core.kernels.ops import Ops
from lanewise.core.kernels.threads import default_threads, use_threads
from lanewise.core.options import Options


@dataclass(frozen=True)
class Placement:
    """The back end of each stage and of the drafter. A device has one, however often it is named."""

    stages: tuple[Ops, ...]
    shares: tuple[float, ...]  # of the layers
    drafter: Ops

    @property
    def backends(self) -> list[Ops]:
        return list(dict.fromkeys((*self.stages, self.drafter)))

    @property
    def maker(self) -> torch.device:
        """Where a synthetic target is made: in one place, since its values follow the kind of device."""
        return next((ops for ops in self.stages if ops.has_card), self.stages[0]).device

    def ranges(self, layers: int) -> list[range]:
        ends = [0, *(round(layers * share / sum(self.shares)) for share in accumulate(self.shares))]
        ranges = [range(*pair) for pair in pairwise(ends)]
        if not all(ranges):
            empty = 1 + ranges.index(range(0))
            raise SetupError(
                f"device {empty} of --target-gpus would get none of the {layers} layers; "
                "name fewer devices, or change --target-layer-split"
            )
        return ranges


def place(options: Options, rank: int = 0) -> Placement:
    """Under tensor parallelism, one rank's device is the only stage, and this machine's ranks share its cores."""
    use_threads(max((options.threads or default_threads()) // len(options.local_ranks), 1))
    named, drafter = _named(options, options.local_ranks.index(rank))
    shares = _shares(options.target_layer_split, len(named))
    backends: dict[str, Ops] = {}

    def backend(name: str, flag: str) -> Ops:
        ops = backends.get(name) or ops_for(name, flag)
        backends[name] = backends.setdefault(str(ops.device), ops)
        return backends[name]

    stages = tuple(backend(*stage) for stage in named)
    placement = Placement(stages, shares, backend(*drafter))
    if options.gpu_memory:
        for ops in placement.backends:
            ops.cap(int(options.gpu_memory * 2**30))
    return placement


def check_devices(options: Options) -> None:
    """Refuse the devices that `place` would, without taking any."""
    for local in range(len(options.local_ranks)):
        stages, drafter = _named(options, local)
        for name, flag in (*stages, drafter):
            usable_device(name, flag)


def rank_devices(options: Options) -> list[tuple[str, str]]:
    """Of this machine's ranks, with their flags: those of --target-gpus, or else GPUs in a row from --device."""
    named, count = _named_stages(options), len(options.local_ranks)
    flag = f"--tensor-parallel {options.tensor_parallel}"
    if not torch.distributed.is_available():
        raise SetupError(f"{flag} needs torch.distributed, which this build of torch lacks")
    if options.target_gpus is None:
        first = usable_device(*named[0])
        names = ["cpu" if first.type == "cpu" else f"cuda:{first.index + local}" for local in range(count)]
        return [(name, f"{flag} needs {count} GPUs on this machine, and") for name in names]
    if len(named) != count:
        raise SetupError(f"with {flag}, --target-gpus must name a device for each rank on this machine ({count})")
    return named


def _named(options: Options, local: int) -> tuple[list[tuple[str, str]], tuple[str, str]]:
    """Each stage's device and the drafter's, with the flags that name them, for one of this machine's ranks."""
    ranks = rank_devices(options) if options.has_ranks else []
    stages = [ranks[local]] if ranks else _named_stages(options)
    if options.draft_gpu is None:
        return stages, stages[-1]
    drafter, taken = _name("--draft-gpu", options.draft_gpu), [name for name, _ in ranks]
    if drafter != "cpu" and drafter in taken and drafter != taken[0]:
        cause = f"--draft-gpu {drafter} is the GPU of rank {taken.index(drafter)}, which plans with all of its memory"
        raise SetupError(f"{cause}; leave the drafter with rank 0, or name a GPU that no rank has")
    return stages, (drafter, "--draft-gpu")


def _named_stages(options: Options) -> list[tuple[str, str]]:
    return [(name, "--device" if options.target_gpus is None else "--target-gpus") for name in _stage_names(options)]


def _stage_names(options: Options) -> list[str]:
    if options.target_gpus is None:
        return [options.device]
    names = [_name("--target-gpus", part) for part in options.target_gpus.split(",")]
    if any(options.device not in ("auto", name, name.partition(":")[0]) for name in names):
        raise SetupError(f"--device {options.device} contradicts --target-gpus {options.target_gpus}; give only one")
    return names


def _name(flag: str, text: str) -> str:
    if not (match := re.fullmatch(r"cpu|(?:cuda:)?([0-9]{1,4})", text.strip())):
        raise SetupError(f"{flag} names a device by its number, as cuda:N or as cpu, not as {text!r}")
    return f"cuda:{int(match[1])}" if match[1] else "cpu"


def _shares(text: str | None, count: int) -> tuple[float, ...]:
    try:
        shares = (1.0,) * count if text is None else tuple(map(float, text.split(",")))
    except ValueError:
        shares = (0.0,)
    if not all(share > 0 for share in shares) or sum(shares) == math.inf:
        raise SetupError(f"--target-layer-split must be positive numbers with commas between them, not {text!r}")
    if len(shares) != count:
        raise SetupError(f"--target-layer-split {text} must have a share for each device of --target-gpus ({count})")
    return tuple(share / sum(shares) for share in shares)
