"""How many Ray Train workers share a trial, and the resources of each."""

import math
import os
from typing import NamedTuple

from drpipe.compute import DataParallelism
from drpipe.engines.ray_cluster import plan_network_trial


class GroupPlan(NamedTuple):
    worker_count: int
    resources: dict[str, float]  # of one worker
    environment: dict[str, str]


def plan_group(
    nodes: list[dict[str, float]], parallelism: DataParallelism, requested_count: int | None
) -> GroupPlan:
    """`nodes` are the nodes' resources. `requested_count` may exceed the number of CPU nodes."""
    resources, slot_count = plan_network_trial(nodes)
    if "GPU" in resources:
        count = min(requested_count or slot_count, slot_count, parallelism.max_workers)
        return GroupPlan(count, resources, {})
    core_count, part_count = int(resources["CPU"]), parallelism.cpu_part_count
    # A part has as many threads as on one node, since their number affects the rounding. So
    # further nodes gain nothing once each part has a core.
    useful_count = min(slot_count, math.ceil(part_count / core_count))
    limits = part_count, parallelism.max_workers, slot_count * core_count
    count = min(requested_count or useful_count, *limits)
    if count <= slot_count:
        return GroupPlan(count, resources, {})
    environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(core_count))}
    return GroupPlan(count, {"CPU": core_count // math.ceil(count / slot_count)}, environment)
