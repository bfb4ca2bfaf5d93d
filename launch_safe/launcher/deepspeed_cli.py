"""Reads a `deepspeed` command line, and lets DeepSpeed's own runner choose the hosts and slots."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import socket
import sys
from typing import Any
from unittest import mock

from launch_safe import cluster
from launch_safe.cluster import commands
from launch_safe.launcher import accelerate_cli, remote_start
from launch_safe.launcher.command import (
    DeepSpeedJob,
    OtherLauncher,
    parse_with,
    refuse_unknown,
    settings,
)
from launch_safe.protocol import variables
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import DistributedFlags, Request
from launch_safe.util.messages import warn

_NAME = "deepspeed"
_READ = """user_script user_args module no_python no_local_rank hostfile include exclude num_nodes
    num_gpus master_addr master_port node_rank no_ssh force_multi launcher ssh_port quiet
    enable_each_rank_log no_ssh_check log_level""".split()
# DeepSpeed reads these only if it starts other hosts.
_FOR_OTHER_HOSTS = ("launcher_args", "venv_script")
_STARTERS = ("pdsh", "openmpi", "mpich", "impi", "mvapich", "slurm")
# A shell reads the lines of `.deepspeed_env`, so a value may have quotes and a comment.
_VALUE = re.compile(r"""^(?:(["'])(.*?)\1|(.*?))(?:\s+#.*)?$""")
# Before the name of a variable of that file which describes one host, on its way there.
_ON_EACH_HOST = variables.PRIVATE_PREFIX + "EXPORT_"

Hosts = dict[str, list[int]]  # the devices of each


class _Chosen(Exception):
    """Ends DeepSpeed's `main` once it has chosen the hosts, and before it starts any."""


def read(words: list[str]) -> OtherLauncher:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Its logger keeps the stream.
            from deepspeed.launcher import runner
    except ImportError as error:
        raise LaunchError(
            f"{sys.executable} cannot import DeepSpeed: {error}. Run `pip install deepspeed`."
        ) from error
    with mock.patch.object(sys, "argv", [_NAME]):
        args, defaults = parse_with(_NAME, runner.parse_args, words), runner.parse_args(["script"])
    refuse_unknown(_NAME, args, defaults, [*_READ, *_FOR_OTHER_HOSTS])
    task, started = cluster.detect(os.environ), remote_start.started()
    started = started if started and started.slots else None  # from a hostfile
    in_step, no_ssh = bool(task and task.tasks > 1), getattr(args, "no_ssh", False)
    is_filtered, has_file = bool(args.include or args.exclude), os.path.isfile(args.hostfile)
    if not (has_file or started or args.hostfile == defaults.hostfile or (task and task.task)):
        warn(f"there is no hostfile {args.hostfile}, so the job runs without one. Check its path.")

    nodes, count = (number if number > 0 else None for number in (args.num_nodes, args.num_gpus))
    node, address = None, args.master_addr or None
    hosts: Hosts = {}
    slots: list[int] | None = None
    if started and started.slots:
        _export_on_this_host()
        slots = started.slots[started.node or (task and task.task) or 0]
    elif has_file or is_filtered or not (task or cluster.scheduler(os.environ).job_id()):
        hosts = _choose(runner, args, has_file)
        names = list(hosts)
        place = args.node_rank if no_ssh else _place(names, task.task or 0) if task else 0
        slots = hosts[names[place]]
        if len(hosts) > 1:
            nodes = len(hosts)
        if len(hosts) > 1 and no_ssh:
            node, address = place, address or remote_start.ssh_host_name(names[0])

    starter = None
    if started or (has_file and (len(hosts) > 1 or args.force_multi) and not no_ssh):
        starter = args.launcher.lower()
    if starter and not started:
        refuse_unknown(_NAME, args, defaults, _READ)
        if starter not in _STARTERS:
            raise LaunchError(f"--launcher {args.launcher} is not one of {', '.join(_STARTERS)}.")
        _export(args)
    if slots and not is_filtered and cluster.scheduler(os.environ).granted_gpus(or_job=True):
        count, slots = len(slots), None  # DeepSpeed counts from GPU 0, which may be another job's.

    logs = args.enable_each_rank_log
    job = DeepSpeedJob(
        # Under MPI and Slurm, DeepSpeed starts the script itself, and not its launcher.
        passes_local_rank=not args.no_local_rank and starter in (None, "pdsh"),
        log_folder=None if logs in ("None", "") else logs,
        slots=slots,
        starter=None if in_step or started else starter,
        hosts=hosts,
    )
    shared = settings(
        training_script=args.user_script,
        training_script_args=args.user_args,
        module=args.module,
        no_python=args.no_python,
        quiet=getattr(args, "quiet", False),
    )
    flags = DistributedFlags(count, nodes, node, address, args.master_port)
    request = Request(flags, counts_per_node=True, launcher=_NAME)
    return OtherLauncher(shared, request, deepspeed=job)


def _choose(runner: Any, given: argparse.Namespace, has_file: bool) -> Hosts:
    def end(hosts: Hosts) -> None:
        raise _Chosen(hosts)

    # With these two, it asks no host anything.
    args = argparse.Namespace(**vars(given) | {"no_ssh_check": True, "master_addr": "unused"})
    pool = remote_start.read_hostfile(args.hostfile) if has_file else None
    replaced: dict[str, Any] = {"parse_args": lambda *_: args, "fetch_hostfile": lambda _: pool}
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(runner, encode_world_info=end, **replaced))
            stack.enter_context(accelerate_cli.environment(dict(os.environ)))
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
            runner.main()
    except _Chosen as chosen:
        if hosts := chosen.args[0]:
            return {host: list(slots) for host, slots in hosts.items()}
    except (ValueError, RuntimeError, AssertionError) as error:
        raise LaunchError(f"deepspeed refuses these settings: {error}") from error
    raise LaunchError("--include or --exclude leaves no slot to run on. Correct it.")


def _place(hosts: list[str], task: int) -> int:
    """Return a task's line of the hostfile. After a requeue, that may name other nodes."""
    short, own = [host.partition(".")[0] for host in hosts], socket.gethostname().partition(".")[0]
    return short.index(own) if own in short else task % len(hosts)


def _export_on_this_host() -> None:
    env = os.environ
    for name in [name for name in env if name.startswith(_ON_EACH_HOST)]:
        value = re.sub(r"\$(HOSTNAME\b|\{HOSTNAME\})", socket.gethostname(), env.pop(name))
        env[name.removeprefix(_ON_EACH_HOST)] = os.path.expandvars(value)


def _export(args: argparse.Namespace) -> None:
    """Set what DeepSpeed exports to the hosts of a job that it starts from a hostfile."""
    env = os.environ
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (os.getcwd(), env.get("PYTHONPATH"))))
    for name, value in remote_start.deepspeed_env_files().items():
        if (name := name.removeprefix("export ").strip()).isidentifier():
            value = _VALUE.sub(r"\2\3", value.strip(), count=1)
            if "$(" in value or "`" in value:
                raise LaunchError(
                    f"{name} in .deepspeed_env runs a command, and launch-safe starts no shell "
                    "for it. Write its value, in which $HOSTNAME and other variables work."
                )
            if "HOSTNAME" in value or not commands.carried({name: value}):
                env[_ON_EACH_HOST + name] = value
            else:
                env[name] = os.path.expandvars(value)
        elif not name.startswith("#"):
            warn(f"{name!r:.80} in .deepspeed_env is no variable's name, and is left out.")
    if port := getattr(args, "ssh_port", None):
        env["PDSH_SSH_ARGS_APPEND"] = f"{env.get('PDSH_SSH_ARGS_APPEND', '')} -p {port}"
