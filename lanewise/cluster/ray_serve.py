"""Replicas on Ray Serve, which places them on a cluster's GPUs and starts them again when they die."""

import logging
import os
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from lanewise.cluster.client import ClusterClient
from lanewise.cluster.replica import Bulletin, Replica
from lanewise.core.errors import SetupError
from lanewise.core.messages.protocol import Command, Report
from lanewise.core.options import Options
from lanewise.core.startup.steering_options import with_absolute_paths

try:
    import ray
    from ray import serve

    from lanewise.cluster.ray_ranks import SplitReplica
except ImportError as error:
    raise SetupError("--replicas needs Ray Serve: install Lanewise with its extra `ray`") from error


class _RayLink:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def run(self, lease: str, options: Options) -> AsyncGenerator[Bulletin, None]:
        response = self._handle.options(stream=True).run.remote(lease, options)
        try:
            async for bulletin in response:
                yield bulletin
        finally:
            response.cancel()

    async def take(self, lease: str, commands: Sequence[Command]) -> None:
        await self._handle.take.remote(lease, commands)


@contextmanager
def ray_client(
    assemble: str, options: Options, replicas: int, address: str, name: str, report: Report
) -> Iterator[ClusterClient]:
    """Each replica is an application of its own, so that it can be addressed. One of the same name is replaced."""
    with ExitStack() as stack:
        _connect(address)
        stack.callback(ray.shutdown)
        device, resources = _placement(options, replicas)
        bundle = {"GPU" if resources["num_gpus"] else "CPU": 1}
        group: Any = {"placement_group_bundles": [bundle] * options.tensor_parallel} if options.has_ranks else {}
        deployment = serve.deployment(
            SplitReplica if options.has_ranks else Replica,
            ray_actor_options=resources,
            graceful_shutdown_timeout_s=1,
            graceful_shutdown_wait_loop_s=0.1,
            logging_config={"enable_access_log": False},
            **group,
        )
        given = (assemble, resources) if options.has_ranks else (assemble,)
        names = [f"{name}-{number}" for number in range(1, replicas + 1)]
        for each in names:
            stack.callback(_delete, each)
        report(f"Placing {replicas} replicas on Ray")
        handles = _deploy([serve.RunTarget(deployment.bind(*given), each, route_prefix=None) for each in names])
        options = _portable(replace(options, device=device))
        yield stack.enter_context(ClusterClient([_RayLink(handle) for handle in handles], options, report))


def _connect(address: str) -> None:
    """A cluster is only ever joined: what it listens on and reports is for its owner to choose."""
    if address in ("", "local"):
        raise SetupError(f"--ray-address takes auto or the head node's HOST:PORT, not {address!r}")
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise SetupError(f"no Ray cluster answers at --ray-address {address}; `ray start --head` starts one") from error
    serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})
    logging.getLogger("ray.serve").setLevel(logging.ERROR)


def _placement(options: Options, replicas: int) -> tuple[str, dict[str, int]]:
    """The device that each rank of a replica opens, and what Ray sets aside for it."""
    device, ranks, totals = options.device, options.tensor_parallel, ray.cluster_resources()
    if device == "auto":
        device = "cuda" if totals.get("GPU") else "cpu"
    if device not in ("cuda", "cpu"):
        raise SetupError(f"Ray chooses each replica's GPU, so --device is auto, cuda or cpu, not {device}")
    kind = "GPU" if device == "cuda" else "CPU"
    if (count := int(totals.get(kind, 0))) < replicas * ranks:
        each = f"{ranks} {kind}s for each, under --tensor-parallel {ranks}" if ranks > 1 else f"a {kind} for each"
        raise SetupError(f"--replicas {replicas} needs {each}, and the Ray cluster has {count}")
    return device, {"num_cpus": int(kind == "CPU"), "num_gpus": int(kind == "GPU")}


def _deploy(targets: Sequence[serve.RunTarget]) -> Sequence[Any]:
    try:
        return serve.run_many(targets)
    except RuntimeError as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise SetupError(f"Ray could not start a replica; is Lanewise installed on every node? {cause}") from error


def _delete(name: str) -> None:
    with suppress(ray.exceptions.RayError):  # the cluster may be what has gone
        serve.delete(name)


def _portable(options: Options) -> Options:
    """A replica has another working folder."""

    def whole(path: str | None) -> str | None:
        return os.path.abspath(path) if path and os.path.exists(path) else path

    folder = options.kv_cache_dir and os.path.abspath(os.path.expanduser(options.kv_cache_dir))
    target, drafter, scorer = map(whole, (options.target, options.drafter, options.prefill_drafter))
    options = with_absolute_paths(options)
    return replace(options, target=target, drafter=drafter, prefill_drafter=scorer, kv_cache_dir=folder)
