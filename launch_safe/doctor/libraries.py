"""The libraries of each rank, read from their metadata so that none is imported.

The known faults of upstream's libraries, and the guard for each.
"""

from __future__ import annotations

import contextlib
import os
import platform
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Optional

from launch_safe import __version__
from launch_safe.doctor.findings import PROBLEM, WARNING, Facts, Finding, hosts_by
from launch_safe.guards import GUARDS, import_hook
from launch_safe.protocol import variables
from launch_safe.util.messages import listed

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


def summarise_versions(ranks: list[tuple[str, Versions]]) -> Facts:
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


def judge_versions(libraries: Facts) -> Iterator[Finding]:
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


@dataclass(frozen=True)
class Fault:
    guard: str | None
    needs: str  # conditions that must all hold, such as "transformers>=4.39 torch<2.6 deepspeed"
    text: str
    fix: str = ""  # where there is no guard
    unless: str = ""  # a variable that works around it


FAULTS = (
    Fault(
        "checkpoint",
        "transformers<4.38",
        "ranks race to rename tmp-checkpoint-N, and the save fails",
    ),
    Fault(
        "checkpoint",
        "transformers>=4.38 transformers<4.39",
        "other nodes delete tmp-checkpoint-N while rank 0 renames it",
    ),
    Fault("checkpoint", "transformers>=4.39", "a kill in mid-save leaves a torn checkpoint"),
    Fault("checkpoint", "accelerate", "save_state deletes old checkpoints, then writes in place"),
    Fault("checkpoint", "deepspeed", "only rank 0's disk gets the file `latest`"),
    Fault("resume", "transformers", "each rank resumes from its highest folder, whole or not"),
    Fault("resume", "accelerate", "load_state takes the highest folder, whole or not"),
    Fault("resume", "deepspeed", "ZeRO cannot resume from private disks"),
    Fault("save_on_each_node", "transformers", "a flag that does not fit the disks goes unnoticed"),
    Fault("save_on_each_node", "transformers>=5.0", "only rank 0 writes weights, despite the flag"),
    Fault(
        "main_process_first", "transformers", "every node's leader builds a shared cache at once"
    ),
    Fault("main_process_first", "accelerate", "followers time out behind a slow or failed leader"),
    Fault("cpu_ranks", "accelerate>=1.0", "without a GPU, each rank is process 0 of 1"),
    Fault("nested_launcher", "torch", "ranks that each start a launcher multiply the job"),
    Fault("stop", "accelerate", "a job dies unsaved of SIGUSR1, SIGTERM and its time limit"),
    Fault("progress", "torch", "a job that hangs says nothing until a collective times out"),
    Fault("caches", "transformers", "ranks race to copy a model's custom code into the cache"),
    Fault("caches", "torch", "the lock of a killed extension build stalls every later start"),
    Fault("caches", "triton", "jobs lose files in a Triton cache on a shared disk"),
    Fault("ddp_timeout", "transformers", "ddp_timeout misses CPU groups and DeepSpeed's"),
    Fault("teardown", "torch", "a gloo job that has finished can abort at exit"),
    Fault(
        None,
        "transformers<4.47 torch>=2.6",
        "a resume fails, since torch refuses to load Trainer's random state",
        "Upgrade transformers. Or, if you trust every file that the job loads, set "
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1.",
        unless="TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD",
    ),
    Fault(
        None,
        "transformers>=4.52 torch<2.6",
        "a resume fails, since transformers refuses to call this torch's torch.load",
        "Upgrade torch to 2.6 or later.",
    ),
)


def defences() -> list[str]:
    """The guards and workarounds that are in force in this rank."""
    attached = any(type(finder).__module__ == import_hook.__name__ for finder in sys.meta_path)
    truths = ("1", "y", "yes", "true")
    return [guard for guard in GUARDS if attached and variables.guard_is_on(guard)] + [
        fault.unless for fault in FAULTS if os.environ.get(fault.unless, "").lower() in truths
    ]


def _holds(condition: str, versions: Versions) -> bool:
    name, _, limit = condition.replace(">=", "<").partition("<")
    version = versions.get(name)
    if not version or not limit:
        return bool(version)
    return (release(version) >= release(limit)) == (">=" in condition)


def summarise_faults(ranks: list[tuple[str, Versions, list[str]]]) -> list[Facts]:
    """The faults that apply on any host. Each rank gives its host, versions and defences."""
    found = []
    for fault in FAULTS:
        struck = [
            (bool({fault.guard, fault.unless} & set(defended)), host)
            for host, versions, defended in ranks
            if all(_holds(condition, versions) for condition in fault.needs.split())
        ]
        if struck:
            found.append(
                {
                    "applies_to": fault.needs,
                    "text": fault.text,
                    "guard": fault.guard,
                    "fix": fault.fix or None,
                    "exposed": hosts_by(struck).get(False, []),
                }
            )
    return found


def judge_faults(faults: list[Facts]) -> Iterator[Finding]:
    exposed = [fault for fault in faults if fault["exposed"]]
    for guard in dict.fromkeys(fault["guard"] for fault in exposed if fault["guard"]):
        its = [fault for fault in exposed if fault["guard"] == guard]
        hosts = list(dict.fromkeys(host for fault in its for host in fault["exposed"]))
        yield Finding(
            WARNING,
            "faults",
            f"the guard {guard} is off on {listed(hosts)}: {'; '.join(f['text'] for f in its)}",
            "Take it out of --no-guard and LAUNCH_SAFE_NO_GUARD. If it is in neither, see that "
            "Python gets the PYTHONPATH that launch-safe sets.",
            hosts,
        )
    for fault in exposed:
        if not fault["guard"]:
            text = f"with {fault['applies_to']} on {listed(fault['exposed'])}, {fault['text']}"
            yield Finding(WARNING, "faults", text, fault["fix"], fault["exposed"])
