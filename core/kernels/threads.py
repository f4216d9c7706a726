"""How many threads work on the CPU. The count decides how work is cut up, and never a result."""

import os
from pathlib import Path

import psutil
import torch

from lanewise.core.kernels.cgroups import cpu_quota


def use_threads(count: int | None) -> None:
    """Set the count for torch, which the CPU back end follows, and for the tokenizers library."""
    count = count or default_threads()
    torch.set_num_threads(count)
    os.environ.setdefault("RAYON_NUM_THREADS", str(count))  # read once, when the first text is encoded


def default_threads() -> int:
    """OMP_NUM_THREADS or a thread for each core, within the CPU quota.

    A quota is rounded down: threads spin while they wait, and a group that overdraws is stopped as a whole.
    """
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    asked = int(outermost) if outermost.isdecimal() else 0
    return max(int(min(asked or physical_cores(), cpu_quota())), 1)


def physical_cores() -> int:
    """The cores that this process may run on, counting the hardware threads of each as one."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    allowed = os.sched_getaffinity(0)
    siblings = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in allowed]
    try:
        return len({path.read_text() for path in siblings})
    except OSError:
        return len(allowed)
