"""torchrun's PET_* variables, with which Kubeflow describes a job to each of its pods.

For one machine, Accelerate leaves the node count, the node's number and the address to torchrun's
parser, which reads them from these. It still sets the ranks per node, the port and the backend.
"""

from __future__ import annotations

import re
from dataclasses import replace

from launch_safe.messages import LaunchError
from launch_safe.topology.records import Environment, Request, number

SOURCE = "torchrun's PET_* variables"
_C10D_PORT = 29400


def node_range(env: Environment) -> tuple[int, int]:
    """PET_NNODES=2, or 1:4 for an elastic job."""
    text = env.get("PET_NNODES") or "1"
    if not (match := re.fullmatch(r"\s*([0-9]+)(?::([0-9]+))?\s*", text)):
        raise LaunchError(f"PET_NNODES is {text!r}. Set it to the number of nodes, or unset it.")
    return int(match[1]), int(match[2] or match[1])


def describes_job(env: Environment, request: Request) -> bool:
    if (request.merged.num_machines or 1) > 1 or env.get("PET_STANDALONE", "0") != "0":
        return False
    return node_range(env)[1] > 1


def is_elastic(env: Environment, request: Request) -> bool:
    """Return whether torchrun would start with fewer nodes than the most. `static` does not."""
    fewest, most = node_range(env)
    return fewest < most and request.by_arrival


def wired(env: Environment, request: Request) -> Request:
    """`request` with PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=job-0.job filled in.

    PET_RDZV_ENDPOINT=job-0.job:29400 takes the place of the address and the port.
    """
    address, port = env.get("PET_MASTER_ADDR") or "127.0.0.1", request.merged.main_process_port
    if match := re.fullmatch(r"\[?(.+?)]?(?::([0-9]+))?", env.get("PET_RDZV_ENDPOINT", "").strip()):
        address, port = match[1], int(match[2] or _C10D_PORT)
    nodes = node_range(env)[1]
    node = number(env, "PET_NODE_RANK") if "PET_NODE_RANK" in env else 0
    if node >= nodes:
        raise LaunchError(
            f"PET_NODE_RANK={node} does not fit PET_NNODES={env['PET_NNODES']}. "
            f"Number the nodes from 0 to {nodes - 1}."
        )
    flags = replace(
        request.flags,
        num_machines=nodes,
        machine_rank=node,
        main_process_ip=address,
        main_process_port=port,
    )
    # An elastic job gives its nodes an endpoint and no numbers.
    by_arrival = request.by_arrival or ("PET_NODE_RANK" not in env and match is not None)
    return replace(request, flags=flags, by_arrival=by_arrival, counts_per_node=True)
