"""The libraries of each rank, read from their metadata so that none is imported."""

from __future__ import annotations

import contextlib
import platform
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Optional

from launch_safe import __version__
from launch_safe.doctor.findings import PROBLEM, WARNING, Facts, Finding, hosts_by
from launch_safe.messages import listed

Versions = dict[str, Optional[str]]

# Ranks that differ in one of these run different collectives, or write different checkpoints.
_VITAL = ("python", "launch-safe", "torch", "accelerate", "transformers", "deepspeed")
_OTHERS = """datasets tokenizers huggingface-hub safetensors peft trl numpy triton flash-attn
bitsandbytes mpi4py nvidia-nccl-cu11 nvidia-nccl-cu12 nvidia-nccl-cu13""".split()


def release(version: str) -> tuple[int, ...]:
    """(2, 1) for 2.1.0+cu118."""
    return tuple(map(int, re.findall(r"[0-9]+", version)[:2]))


def installed() -> Versions:
    found: Versions = {"python": platform.python_version(), "launch-safe": __version__}
    for name in (*_VITAL[2:], *_OTHERS):
        found[name] = None
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    found["nvidia-driver"] = None
    with contextlib.suppress(OSError):
        found["nvidia-driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    return found


def summarise(ranks: list[tuple[str, Versions]]) -> Facts:
    """For each library that any host has, its versions and their hosts, the most common first."""
    names = dict.fromkeys(name for _, versions in ranks for name in versions if versions[name])
    return {
        name: [
            {"version": version, "hosts": hosts}
            for version, hosts in hosts_by((v.get(name), host) for host, v in ranks).items()
        ]
        for name in names
    }


def spell_out(variants: list[Facts]) -> str:
    return "; ".join(f"{v['version'] or 'none'} on {listed(v['hosts'])}" for v in variants)


def judge(libraries: Facts) -> Iterator[Finding]:
    for name, variants in libraries.items():
        if len(variants) > 1:
            patch_only = name == "python" and len({release(v["version"]) for v in variants}) == 1
            yield Finding(
                PROBLEM if name in _VITAL and not patch_only else WARNING,
                "versions",
                f"{name} differs between nodes: {spell_out(variants)}",
                "Ask the site to install one driver on all nodes."
                if name == "nvidia-driver"
                else "Run every node from one environment. Check PATH and PYTHONPATH there, and "
                "packages under ~/.local.",
                [host for variant in variants[1:] for host in variant["hosts"]],
            )
