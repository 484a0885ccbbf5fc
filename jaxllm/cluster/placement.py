"""Reserves GPUs in the cluster: one bundle on each host."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import ray
from ray._private.state import available_resources_per_node
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from jaxllm.config.options import EngineOptions
from jaxllm.types.errors import ConfigError

RESERVE_SECONDS = 30.0  # for nodes that are still joining, and for a last server's GPUs
ATTEMPT_SECONDS = 5.0


class Place(NamedTuple):
    name: str  # for messages
    ip: str
    gpus: int
    bundle: PlacementGroupSchedulingStrategy


@contextmanager
def reserved(options: EngineOptions) -> Iterator[list[Place]]:
    """Reserve the GPUs for the block, and yield their hosts in pipeline order."""
    deadline = time.monotonic() + RESERVE_SECONDS
    while True:
        free = {
            node: int(own.get("GPU", 0)) for node, own in available_resources_per_node().items()
        }
        if counts := choose_gpu_counts(list(free.values()), options):
            group = placement_group([{"GPU": count} for count in counts], "STRICT_SPREAD")
            try:
                if group.wait(ATTEMPT_SECONDS):  # or another engine was quicker
                    yield _places(group, counts)
                    return
            finally:
                remove_placement_group(group)
        if time.monotonic() > deadline:
            raise ConfigError(_too_few(options, free))
        time.sleep(random.uniform(0.2, 1))


def choose_gpu_counts(free: list[int], options: EngineOptions) -> list[int] | None:
    """Return how many GPUs to take on each of the fewest hosts, splitting no stage if possible."""
    for unit in (options.tensor_parallel_size, 1):
        counts, left = [], options.devices_per_replica
        for available in sorted(free, reverse=True):
            if count := min(left, available // unit * unit):
                counts.append(count)
                left -= count
        if not left:
            return counts
    return None


def _places(group: Any, counts: list[int]) -> list[Place]:
    nodes = {node["NodeID"]: node for node in ray.nodes()}
    chosen = placement_group_table(group)["bundles_to_node_id"]
    return [
        Place(
            f"host {index} ({_describe(nodes[chosen[index]])})",
            nodes[chosen[index]]["NodeManagerAddress"],
            count,
            PlacementGroupSchedulingStrategy(group, index),
        )
        for index, count in enumerate(counts)
    ]


def _describe(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']}, {node['NodeManagerAddress']}"


def _too_few(options: EngineOptions, free: dict[str, int]) -> str:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    each = "; ".join(
        f"{free.get(node['NodeID'], 0)} of {node['Resources'].get('GPU', 0):g} on {_describe(node)}"
        for node in nodes
    )
    return (
        f"{options.describe_devices()}, but the Ray cluster has too few GPUs free ({each}). Lower "
        "it, add a node with `ray start --address`, or end what holds the others (`ray status`)."
    )
