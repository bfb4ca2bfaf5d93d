"""Reads a torchrun command line and the PET_* variables, with torchrun's own parser."""

from __future__ import annotations

import argparse
import os
import uuid
from typing import Any

from launch_safe import cluster
from launch_safe.launcher import accelerate_cli, signals, wrapper_link
from launch_safe.launcher.command import OtherLauncher, parse_with, refuse_unknown, settings
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import DistributedFlags, Request

_NAME = "torchrun"
_C10D_PORT = 29400
# These have the same name and meaning under Accelerate.
_SHARED = """training_script training_script_args module no_python max_restarts role rdzv_conf
    log_dir redirects tee local_ranks_filter""".split()
# For these it matters whether they were given: if not, the scheduler has the answer.
_PLACE = ("nnodes", "node_rank", "master_addr")
_READ = """nproc_per_node master_port standalone rdzv_backend rdzv_endpoint rdzv_id
    signals_to_handle shutdown_timeout""".split()
# The launchers test their addresses themselves, wait without polling, and start no function.
_NEEDLESS = ("local_addr", "monitor_interval", "start_method")


def read(words: list[str], one_per_gpu: bool = False, is_plain: bool = False) -> OtherLauncher:
    from torch.distributed import run as upstream

    with accelerate_cli.environment({}):
        defaults = upstream.get_args_parser().parse_args(["script"])
    try:
        parser = upstream.get_args_parser()
        parser.prog = _NAME
        parser.set_defaults(**{n: None for n in _PLACE if f"PET_{n.upper()}" not in os.environ})
        args = parse_with(_NAME, parser.parse_args, words)
        refuse_unknown(_NAME, args, defaults, [*_SHARED, *_PLACE, *_READ, *_NEEDLESS], "PET_")
        count = None if one_per_gpu else upstream.determine_local_world_size(args.nproc_per_node)
        request = _request(upstream, args, count)
    except (ValueError, RuntimeError) as error:
        raise LaunchError(
            f"torchrun refuses these settings: {error}. Check its flags and the PET_* variables."
        ) from error
    if (timeout := getattr(args, "shutdown_timeout", None)) is not None:
        os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(timeout)
    _check_signals(getattr(args, "signals_to_handle", ""))
    # Later releases take a command for one node that names no port as --standalone.
    has_no_port = args.master_port is None and not (args.rdzv_endpoint or request.by_arrival)
    is_standalone = args.standalone or (has_no_port and request.machines == 1)
    run_id = str(uuid.uuid4()) if is_standalone and not _tasks_of_job(request) else args.rdzv_id
    shared = settings(**{name: value for name, value in vars(args).items() if name in _SHARED})
    return OtherLauncher(shared, request, is_plain=is_plain, run_id=run_id)


def _tasks_of_job(request: Request) -> bool:
    task = cluster.detect(os.environ)
    return bool(task and task.tasks > 1 and request.flags.num_machines != 1)


def _request(upstream: Any, args: argparse.Namespace, count: int | None) -> Request:
    from torch.distributed.elastic.rendezvous.utils import (
        _parse_rendezvous_config,
        parse_rendezvous_endpoint,
    )

    task = cluster.detect(os.environ)
    tasks = task.tasks if task else 1
    try:
        fewest, nodes = (
            (1, None) if args.nnodes is None else upstream.parse_min_max_nnodes(args.nnodes)
        )
    except ValueError:
        raise LaunchError(f"--nnodes is {args.nnodes!r}. Give the number of nodes.") from None
    if nodes is not None and not 0 < fewest <= nodes:
        raise LaunchError(f"--nnodes {args.nnodes} is no count of nodes. Use 1 or more.")
    if args.standalone:
        if fewest > 1:
            raise LaunchError(f"--standalone is for one node. Leave it or --nnodes {nodes} out.")
        return Request(
            DistributedFlags(count, 1, None, None, 0), counts_per_node=True, launcher=_NAME
        )
    by_arrival = args.rdzv_backend != "static"
    store = _parse_rendezvous_config(args.rdzv_conf).get("store_type", "tcp")
    if args.rdzv_backend not in ("static", "c10d") or store != "tcp":
        asked = f"backend {args.rdzv_backend}" if store == "tcp" else f"conf store_type={store}"
        raise LaunchError(
            f"launch-safe cannot honour torchrun's --rdzv_{asked}: the nodes meet at a port of "
            "one of them. Use --rdzv_backend c10d, with that node as --rdzv_endpoint."
        )
    if by_arrival and nodes and fewest < nodes:
        is_whole_job = tasks > 1 or wrapper_link.told()
        if not (is_whole_job and fewest <= tasks <= nodes):
            raise LaunchError(
                f"launch-safe cannot honour torchrun's --nnodes {args.nnodes}: nodes cannot come "
                "and go. Give one number. Under `launch-safe sbatch`, --min-nodes lets the job go "
                "on with fewer."
            )
        nodes = tasks
    address, port = (None, None) if by_arrival else (args.master_addr, args.master_port)
    if args.rdzv_endpoint:
        address, port = parse_rendezvous_endpoint(args.rdzv_endpoint, _C10D_PORT)
    node = None if by_arrival else args.node_rank
    if (nodes or 1) > tasks == 1:  # Each node has a command of its own, with torchrun's defaults.
        node = None if by_arrival else node or 0
        address = address or (None if cluster.scheduler(os.environ).job_id() else "127.0.0.1")
    flags = DistributedFlags(count, nodes, node, address and address.strip("[]"), port)
    return Request(
        flags,
        by_arrival=by_arrival,
        group=args.rdzv_id * by_arrival,
        counts_per_node=True,
        launcher=_NAME,
    )


def _check_signals(names: str) -> None:
    handled = {signals.name(number) for number in signals.HANDLED}
    if others := {name.strip() for name in names.split(",")} - handled - {""}:
        raise LaunchError(
            f"launch-safe cannot honour {min(others)} in torchrun's --signals_to_handle. It "
            f"handles {', '.join(sorted(handled))}."
        )
