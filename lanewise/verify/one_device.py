"""The replies of the model without tensor parallelism, which its ranks must give too."""

from dataclasses import replace

import torch

from lanewise.core.family import target_family_of
from lanewise.core.kernels.devices import usable_device
from lanewise.core.messages.protocol import Report
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.startup.cache_options import loader_for
from lanewise.core.startup.loading import open_model
from lanewise.core.startup.placement import rank_devices
from lanewise.core.startup.preflight import preflight
from lanewise.verify.checks import STREAMS
from lanewise.verify.tracing import Trace
from lanewise.verify.trial import SAMPLINGS, Trial


def unsplit_replies(options: Options, tokens: int, report: Report) -> dict[str, list[Trace]]:
    """Plain replies by sampling. The model is dropped again, to leave the ranks its memory.

    Its layers are dealt to this machine's GPUs, which gives the bits of one and holds a model that one could not.
    """
    _check_family(options)
    devices = dict.fromkeys(str(usable_device(*named)) for named in rank_devices(options))
    alone = replace(options.of_followers(), no_mmproj=True, image_max_tokens=None, no_prefix_cache=True)
    alone = replace(alone, tensor_parallel=1, nnodes=1, device="auto", target_gpus=",".join(devices))
    lanes = assemble(alone, report)
    streams = min(STREAMS[-1], lanes.summary.parallel)
    return {sampling: list(Trial.decode(lanes, sampling, streams, tokens).plain) for sampling in SAMPLINGS}


def _check_family(options: Options) -> None:
    """Refuse a model that the ranks would refuse, before it is loaded and run without them."""
    preflight(options)
    target = open_model(options.target, options.synthetic, torch.device("cpu"))
    loader_for(target_family_of(target), target, options)
