"""A replica whose model is split over several of a cluster's GPUs, on one machine or on several."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lanewise.cluster.replica import Replica
from lanewise.core.errors import LanewiseError, SetupError
from lanewise.core.options import Options


class _Node:
    """Runs one follower, just as a further machine would."""

    def address(self) -> str:
        return _address()

    def run(self, options: Options) -> str | None:
        """Returns the cause of an end that the leader did not choose."""
        from lanewise.core.startup.node import run_node

        try:
            run_node(options, report=lambda line: None)
        except LanewiseError as error:
            return str(error)
        return None


class SplitReplica(Replica):
    """It leads from the first bundle of its placement group, and has a follower in each of the others."""

    def __init__(self, assemble: str, resources: Mapping[str, int]) -> None:
        super().__init__(assemble)
        self._resources = resources

    @asynccontextmanager
    async def _followed(self, options: Options, fail: Callable[[LanewiseError], None]) -> AsyncIterator[Options]:
        group, count = ray.util.get_current_placement_group(), options.tensor_parallel
        places = (PlacementGroupSchedulingStrategy(group, bundle) for bundle in range(1, count))  # type: ignore[arg-type]
        nodes: list[Any] = [
            ray.remote(_Node).options(scheduling_strategy=place, **self._resources).remote() for place in places
        ]
        tasks = []
        try:
            own = _address()
            together = set(await asyncio.gather(*(node.address.remote() for node in nodes))) == {own}
            with socket.create_server(("127.0.0.1" if together else own, 0)) as unused:
                address, port = unused.getsockname()
            options = replace(options, nnodes=count, master_addr=address, master_port=port)
            for number, node in enumerate(nodes, 1):
                tasks.append(asyncio.create_task(_attend(node, replace(options, node_rank=number), fail)))
            yield options
        finally:
            for task in tasks:
                task.cancel()
            for node in nodes:
                ray.kill(node)


async def _attend(node: Any, options: Options, fail: Callable[[LanewiseError], None]) -> None:
    """The leader would wait in vain for a follower that cannot start."""
    try:
        cause = await node.run.remote(options)
    except ray.exceptions.RayError as error:
        cause = f"Ray has lost rank {options.node_rank}: {type(error).__name__}"
    if cause:
        fail(SetupError(cause))


def _address() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
