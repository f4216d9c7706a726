"""The replies of the model without tensor parallelism, which its ranks must give too."""

from dataclasses import replace

from lanewise.core.kernels.devices import usable_device
from lanewise.core.messages.protocol import Report
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.startup.placement import rank_devices
from lanewise.verify.checks import STREAMS
from lanewise.verify.tracing import Trace
from lanewise.verify.trial import SAMPLINGS, Trial


def unsplit_replies(options: Options, tokens: int, report: Report) -> dict[str, list[Trace]]:
    """Plain replies by sampling. The model is dropped again, to leave the ranks its memory.

    Its layers are dealt to this machine's GPUs, which gives the bits of one and holds a model that one could not.
    """
    devices = dict.fromkeys(str(usable_device(*named)) for named in rank_devices(options))
    alone = replace(options.of_followers(), no_mmproj=True, image_max_tokens=None, no_prefix_cache=True)
    alone = replace(alone, tensor_parallel=1, nnodes=1, device="auto", target_gpus=",".join(devices))
    lanes = assemble(alone, report)
    streams = min(STREAMS[-1], lanes.summary.parallel)
    return {sampling: list(Trial.decode(lanes, sampling, streams, tokens).plain) for sampling in SAMPLINGS}
