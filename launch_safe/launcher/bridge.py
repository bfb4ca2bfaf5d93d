"""The bridge to `accelerate launch`: its parser, its config files, its environment builders.

Accelerate's own `launch_command` does the dispatch. We only replace the functions at its end
that would start processes, so each flag keeps its meaning, those of later releases included.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from launch_safe.messages import LaunchError, warn
from launch_safe.topology.records import Request, Wiring

SIMPLE, TORCHRUN, DEEPSPEED, STOCK = "simple", "torchrun", "deepspeed", "stock"
_MODES = {
    "simple_launcher": SIMPLE,
    "multi_gpu_launcher": TORCHRUN,
    "deepspeed_launcher": DEEPSPEED,
    "tpu_launcher": STOCK,
    "tpu_pod_launcher": STOCK,
    "sagemaker_launcher": STOCK,
}
_SEAMS = (
    *_MODES,
    "launch_command",
    "prepare_simple_launcher_cmd_env",
    "prepare_multi_gpu_env",
    "prepare_deepspeed_cmd_env",
)
# Flags that real job scripts carry and that some releases lack.
_ACCEPTED = {"--rdzv_backend": "static", "--rdzv_conf": "", "--role": "default", "--log_dir": None}


@dataclass(frozen=True)
class Resolved:
    """The command's settings once Accelerate has merged flags, config file and defaults."""

    mode: str
    args: argparse.Namespace

    @property
    def on_cpu(self) -> bool:
        return self.mode == SIMPLE and bool(self.args.cpu or getattr(self.args, "use_cpu", False))


def _upstream() -> Any:
    try:
        from accelerate.commands import launch
    except ImportError as error:
        raise LaunchError(
            f"{sys.executable} cannot import Accelerate: {error}. Install it with "
            "`pip install accelerate`."
        ) from error
    return launch


def recognised() -> bool:
    return all(callable(getattr(_upstream(), name, None)) for name in _SEAMS)


def parser() -> argparse.ArgumentParser:
    """Accelerate's parser, taking dashes for underscores in every release."""
    made = _upstream().launch_command_parser()
    known = made._option_string_actions
    for flag, default in _ACCEPTED.items():
        if flag not in known:
            made.add_argument(flag, default=default)
    for flag, action in list(known.items()):
        known.setdefault(flag.replace("_", "-"), action)
    return made


@contextlib.contextmanager
def _explained(args: argparse.Namespace) -> Iterator[None]:
    """Turn Accelerate's refusals into ours."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, AssertionError, OSError, RuntimeError) as error:
        config = f" (with the config file {path})" if (path := _config_path(args)) else ""
        raise LaunchError(f"Accelerate refuses these settings{config}: {error}") from error


def _config_path(args: argparse.Namespace) -> str | None:
    default = getattr(_upstream(), "default_config_file", "")
    return args.config_file or (default if os.path.isfile(default) and not args.cpu else None)


def read_request(args: argparse.Namespace) -> Request:
    import yaml

    names = [field.name for field in fields(Wiring)]
    config: dict[str, Any] = {}
    if path := _config_path(args):
        try:
            with _explained(args):
                loaded = _load_config(path)
        except yaml.YAMLError as error:
            raise LaunchError(f"{path} is not valid YAML: {error}") from error
        config = {name: _config_value(path, name, getattr(loaded, name, None)) for name in names}
        if config["num_processes"] == -1:  # Accelerate's mark for "not given".
            config["num_processes"] = None
    flags = Wiring(**{name: getattr(args, name) for name in names})
    return Request(flags, Wiring(**config), by_arrival=args.rdzv_backend != "static")


def _load_config(path: str) -> Any:
    try:
        return _upstream().load_config_from_file(path)
    except AttributeError as error:  # Accelerate's answer to an empty file, a list or plain text.
        raise LaunchError(
            f"{path} holds no `name: value` settings. Write it with `accelerate config`."
        ) from error


def _config_value(path: str, name: str, value: Any) -> Any:
    if value is None or value == "":
        return None
    if name == "main_process_ip":
        return str(value)
    try:
        return int(str(value))
    except ValueError:
        raise LaunchError(f"{path}: {name} is {value!r}. Write a whole number.") from None


def resolve(parsed: argparse.Namespace, tasks: int = 2, ranks_here: int = 1) -> Resolved:
    """Accelerate derives its thread count from the job's shape, so give that once it is known."""
    upstream, args = _upstream(), copy.deepcopy(parsed)
    args.num_machines, args.machine_rank = tasks, 0
    # Accelerate refuses `--multi_gpu` with a count of 1, but accepts it on a machine with one GPU.
    if tasks * ranks_here > 1 or not args.multi_gpu:
        args.num_processes = tasks * ranks_here
    found: list[Resolved] = []
    if not recognised():
        return Resolved(STOCK, args)
    starters = {name: getattr(upstream, name) for name in _MODES}
    level = upstream.logger.level
    try:
        upstream.logger.setLevel(logging.ERROR)  # It would list defaults that we then replace.
        for name, mode in _MODES.items():
            setattr(upstream, name, lambda *given, m=mode: found.append(Resolved(m, given[-1])))
        with _explained(args):
            upstream.launch_command(args)
    finally:
        vars(upstream).update(starters)
        upstream.logger.setLevel(level)
    if args.module and args.no_python:
        raise LaunchError("--module and --no_python exclude each other. Pass one of them.")
    return found[0]


@contextlib.contextmanager
def environment(env: Mapping[str, str]) -> Iterator[None]:
    """Accelerate reads `os.environ` itself."""
    before = dict(os.environ)
    try:
        os.environ.clear()
        os.environ.update(env)
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def build_environment(resolved: Resolved, several_ranks: bool) -> dict[str, str]:
    """`os.environ` with Accelerate's variables. The rank variables are not among them."""
    upstream, args = _upstream(), copy.deepcopy(resolved.args)
    # One machine and any free port: the builders then probe and start nothing of their own.
    args.num_machines, args.num_processes, args.main_process_port = 1, 1, 0
    args.mpirun_hostfile = None
    if isinstance(args.gpu_ids, int):
        args.gpu_ids = str(args.gpu_ids)
    with _explained(args):
        if resolved.mode == SIMPLE:
            env = upstream.prepare_simple_launcher_cmd_env(args)[1]
        elif resolved.mode == TORCHRUN:
            env = upstream.prepare_multi_gpu_env(args)
        elif upstream.is_deepspeed_available():
            env = upstream.prepare_deepspeed_cmd_env(args)[1]
            env.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # As importing DeepSpeed does.
        else:
            raise LaunchError("DeepSpeed is not installed. Run `pip install deepspeed`.")
    if resolved.mode != SIMPLE:
        # On the way to torchrun Accelerate copies each name in capitals: http_proxy as HTTP_PROXY.
        env.update({name.upper(): value for name, value in env.items()})
    distributed = resolved.mode != SIMPLE or (several_ranks and not resolved.on_cpu)
    if distributed and not getattr(upstream, "check_cuda_p2p_ib_support", lambda: True)():
        off = {name: "1" for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE") if name not in env}
        if off:
            warn(f"these GPUs have no peer-to-peer or InfiniBand support: setting {', '.join(off)}")
        env.update(off)
    return env
