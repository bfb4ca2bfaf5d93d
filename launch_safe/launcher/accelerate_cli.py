"""Calls the parser, the config loader and the environment builders of `accelerate launch`.

Accelerate's own `launch_command` does the dispatch. We only replace the functions at its end
that would start processes, so each flag keeps its meaning, those of later releases included.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import enum
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from launch_safe import cluster
from launch_safe.launcher import config_files
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import DistributedFlags, Request
from launch_safe.util.messages import warn


class Mode(enum.Enum):
    SIMPLE = enum.auto()
    TORCHRUN = enum.auto()
    DEEPSPEED = enum.auto()
    STOCK = enum.auto()  # Accelerate itself must start the processes.


_MODES = {
    "simple_launcher": Mode.SIMPLE,
    "multi_gpu_launcher": Mode.TORCHRUN,
    "deepspeed_launcher": Mode.DEEPSPEED,
    **dict.fromkeys(("tpu_launcher", "tpu_pod_launcher", "sagemaker_launcher"), Mode.STOCK),
}
_BUILDERS = "prepare_simple_launcher_cmd_env prepare_multi_gpu_env prepare_deepspeed_cmd_env"
DEEPSPEED_VARIABLE = "ACCELERATE_DEEPSPEED_CONFIG_FILE"
# Flags that real job scripts carry and that some releases lack.
_ACCEPTED = {
    "--rdzv_backend": "static",
    "--rdzv_conf": "",
    "--role": "default",
    "--log_dir": None,
    "--redirects": "0",
}


@dataclass(frozen=True)
class AccelerateArgs:
    """The command's settings once Accelerate has merged flags, config file and defaults."""

    mode: Mode
    args: argparse.Namespace
    config: config_files.Document | None = None

    @property
    def on_cpu(self) -> bool:
        # A quoted `use_cpu: "false"` reaches the ranks as text, and they read it as false.
        cpu = self.args.cpu or getattr(self.args, "use_cpu", False) or False
        return self.mode == Mode.SIMPLE and str(cpu).lower() not in config_files.FALSE_WORDS

    @property
    def deepspeed_launcher(self) -> str | None:
        """DeepSpeed's own launcher, if Accelerate uses one in torchrun's place on several nodes."""
        if self.mode != Mode.DEEPSPEED or not self.args.deepspeed_hostfile:
            return None
        launcher = self.args.deepspeed_multinode_launcher or "pdsh"
        return None if launcher == "standard" else launcher


def _upstream() -> Any:
    try:
        from accelerate.commands import launch
    except ImportError as error:
        raise LaunchError(
            f"{sys.executable} cannot import Accelerate: {error}. Install it with "
            "`pip install accelerate`."
        ) from error
    return launch


def is_supported() -> bool:
    """Return whether this Accelerate has the functions that we replace or call."""
    names = (*_MODES, "launch_command", *_BUILDERS.split())
    return all(callable(getattr(_upstream(), name, None)) for name in names)


def parser() -> argparse.ArgumentParser:
    """Return Accelerate's parser, which now takes dashes for underscores in every release."""
    made = _upstream().launch_command_parser()
    known = made._option_string_actions
    for flag, default in _ACCEPTED.items():
        if flag not in known:
            made.add_argument(flag, default=default)
    for flag, action in list(known.items()):
        known.setdefault(flag.replace("_", "-"), action)
    return made


@contextlib.contextmanager
def _explained(config: config_files.Document | None) -> Iterator[None]:
    """Turn Accelerate's refusals into ours."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, AssertionError, OSError, RuntimeError) as error:
        where = f" (with the config file {config.culprit(str(error))})" if config else ""
        raise LaunchError(f"Accelerate refuses these settings{where}: {error}") from error


def _config(args: argparse.Namespace) -> config_files.Document | None:
    default = "" if args.cpu else getattr(_upstream(), "default_config_file", "")
    path = args.config_file or default
    return config_files.read_accelerate_config(path) if os.path.isfile(path) else None


def clean_files(parsed: argparse.Namespace, resolved: AccelerateArgs, folder: str) -> list[str]:
    """Return flags that give `accelerate launch` clean copies of files that it could not read."""
    flags, config = [], _config(parsed)
    if resolved.mode == Mode.DEEPSPEED and (given := resolved.args.deepspeed_config_file):
        clean, warnings = config_files.prepare_deepspeed_config(given, folder)
        _warn_once(warnings)
        if clean != given:
            flags.append(f"--deepspeed_config_file={clean}")
            config = config and config_files.with_deepspeed_file(config, clean)
    if config and config.needs_copy:
        flags.append(f"--config_file={config_files.copy_to(folder, config)}")
    return flags


def _warn_once(warnings: list[str]) -> None:
    """Warn in the first task only, since all read the same files."""
    if warnings and not ((step := cluster.detect(os.environ)) and step.task):
        for warning in warnings:
            warn(warning)


def read_request(args: argparse.Namespace) -> Request:
    flags = DistributedFlags(*(getattr(args, field.name) for field in fields(DistributedFlags)))
    configured = DistributedFlags()
    if config := _config(args):
        with _explained(config), config_files.readable(config) as path:
            loaded = _upstream().load_config_from_file(path)
        configured = config_files.rank_settings(config, loaded, flags)
        _warn_once(config_files.misread_settings(config))
    return Request(flags, configured, by_arrival=args.rdzv_backend != "static")


def resolve(parsed: argparse.Namespace, tasks: int = 2, ranks_here: int = 1) -> AccelerateArgs:
    """Let Accelerate merge the settings. It derives its thread count from the job's shape."""
    upstream, args = _upstream(), copy.deepcopy(parsed)
    args.num_machines, args.machine_rank = tasks, 0
    # Accelerate refuses `--multi_gpu` with a count of 1, but accepts it on a machine with one GPU.
    if tasks * ranks_here > 1 or not args.multi_gpu:
        args.num_processes = tasks * ranks_here
    found: list[tuple[Mode, argparse.Namespace]] = []
    if not is_supported():
        return AccelerateArgs(Mode.STOCK, args)
    starters = {name: getattr(upstream, name) for name in _MODES}
    level, config = upstream.logger.level, _config(args)
    try:
        upstream.logger.setLevel(logging.ERROR)  # It would list defaults that we then replace.
        for name, mode in _MODES.items():
            vars(upstream)[name] = lambda *given, m=mode: found.append((m, given[-1]))
        with _explained(config), contextlib.ExitStack() as stack:
            if config and config.needs_copy:
                args.config_file = stack.enter_context(config_files.readable(config))
            upstream.launch_command(args)
    finally:
        args.config_file = parsed.config_file
        vars(upstream).update(starters)
        upstream.logger.setLevel(level)
    if args.module and args.no_python:
        raise LaunchError("--module and --no_python exclude each other. Pass one of them.")
    return AccelerateArgs(*found[0], config)


@contextlib.contextmanager
def environment(env: Mapping[str, str]) -> Iterator[None]:
    """Replace `os.environ` for a block, since Accelerate reads it directly."""
    before = dict(os.environ)
    try:
        os.environ.clear()
        os.environ.update(env)
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def build_environment(resolved: AccelerateArgs, several_ranks: bool) -> dict[str, str]:
    """Return `os.environ` with Accelerate's variables, but without the rank variables."""
    upstream, args = _upstream(), copy.deepcopy(resolved.args)
    # One machine and any free port: the builders then probe and start nothing of their own.
    args.num_machines, args.num_processes, args.main_process_port = 1, 1, 0
    args.mpirun_hostfile = None
    if isinstance(args.gpu_ids, int):
        args.gpu_ids = str(args.gpu_ids)
    with _explained(resolved.config):
        if resolved.mode == Mode.SIMPLE:
            env = upstream.prepare_simple_launcher_cmd_env(args)[1]
        elif resolved.mode == Mode.TORCHRUN:
            env = upstream.prepare_multi_gpu_env(args)
        elif upstream.is_deepspeed_available():
            env = upstream.prepare_deepspeed_cmd_env(args)[1]
            env.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # As importing DeepSpeed does.
        else:
            raise LaunchError("DeepSpeed is not installed. Run `pip install deepspeed`.")
    if resolved.mode == Mode.DEEPSPEED and (given := env.get(DEEPSPEED_VARIABLE)):
        env[DEEPSPEED_VARIABLE], warnings = config_files.prepare_deepspeed_config(given)
        _warn_once(warnings)
    if resolved.mode != Mode.SIMPLE:
        # On the way to torchrun Accelerate copies each name in capitals: http_proxy as HTTP_PROXY.
        env.update({name.upper(): value for name, value in env.items()})
    distributed = resolved.mode != Mode.SIMPLE or (several_ranks and not resolved.on_cpu)
    if distributed and not getattr(upstream, "check_cuda_p2p_ib_support", lambda: True)():
        off = {name: "1" for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE") if name not in env}
        if off:
            warn(f"these GPUs have no peer-to-peer or InfiniBand support: setting {', '.join(off)}")
        env.update(off)
    return env
