"""Compares the nodes' libraries, and finds their known faults. It reads only their metadata."""

import contextlib
import os
import platform
import re
import socket
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from launch_safe import __version__
from launch_safe.doctor.findings import PROBLEM, WARNING, Finding, hosts_by
from launch_safe.guards import GUARDS, import_hook
from launch_safe.protocol import variables
from launch_safe.protocol.doctor import Fault, Installation, Variant, Versions
from launch_safe.util.messages import listed

# Ranks that differ in one of these run different collectives, or write different checkpoints.
_VITAL = ("python", "launch-safe", "torch", "accelerate", "transformers", "deepspeed")
_OTHERS = """datasets tokenizers huggingface-hub safetensors peft trl numpy triton flash-attn
bitsandbytes mpi4py nvidia-nccl-cu11 nvidia-nccl-cu12 nvidia-nccl-cu13""".split()

_UNGUARDED = (
    Fault(
        "transformers<4.47 torch>=2.6",
        "a resume fails, since torch refuses to load Trainer's RNG state",
        fix="Upgrade transformers. Or, if you trust every file that the job loads, set "
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1.",
    ),
    Fault(
        "transformers>=4.52 torch<2.6",
        "a resume fails, since transformers refuses to call this torch's torch.load",
        fix="Upgrade torch to 2.6 or later.",
    ),
)
# The variable that works around a fault without a guard, by the fault's conditions.
_WORKAROUNDS = {_UNGUARDED[0].applies_to: "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"}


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


def describe_installation() -> Installation:
    hooked = any(type(finder).__module__ == import_hook.__name__ for finder in sys.meta_path)
    guards = [guard for guard in GUARDS if hooked and variables.guard_is_on(guard)]
    truths = ("1", "y", "yes", "true")
    workarounds = [v for v in _WORKAROUNDS.values() if os.environ.get(v, "").lower() in truths]
    return Installation(socket.gethostname(), installed(), guards + workarounds)


def _release(version: str) -> tuple[int, ...]:
    """Return (2, 1) for 2.1.0+cu118. Unlike in PEP 440, 4.39.0.dev0 counts as 4.39."""
    return tuple(map(int, re.findall(r"[0-9]+", version)[:2]))


def variants(ranks: list[Installation]) -> dict[str, list[Variant]]:
    """Return the versions of each library that any host has, the most common first."""
    names = dict.fromkeys(name for r in ranks for name in r.versions if r.versions[name])
    hosts = {name: hosts_by((r.versions.get(name), r.host) for r in ranks) for name in names}
    return {name: [Variant(*each) for each in hosts[name].items()] for name in names}


def spell_out(found: list[Variant]) -> str:
    return "; ".join(f"{each.version or 'none'} on {listed(each.hosts)}" for each in found)


def judge_versions(libraries: dict[str, list[Variant]]) -> Iterator[Finding]:
    for name, found in libraries.items():
        if len(found) > 1:
            patch_only = name == "python" and len({_release(v.version or "") for v in found}) == 1
            yield Finding(
                PROBLEM if name in _VITAL and not patch_only else WARNING,
                "versions",
                f"{name} differs between nodes: {spell_out(found)}",
                "Ask the site to install one driver on all nodes."
                if name == "nvidia-driver"
                else "Run every node from one environment. Check PATH and PYTHONPATH there, and "
                "packages under ~/.local.",
                [host for variant in found[1:] for host in variant.hosts],
            )


def _holds(condition: str, versions: Versions) -> bool:
    name, _, limit = condition.replace(">=", "<").partition("<")
    version = versions.get(name)
    if not version or not limit:
        return bool(version)
    return (_release(version) >= _release(limit)) == (">=" in condition)


def faults(ranks: list[Installation]) -> list[Fault]:
    """Return the known faults that apply on any host."""
    guarded = [Fault(*row, name) for name in GUARDS for row in GUARDS[name].faults.items()]
    found = []
    for fault in (*guarded, *_UNGUARDED):
        conditions = fault.applies_to.split()
        protection = fault.guard or _WORKAROUNDS.get(fault.applies_to)
        if affected := [r for r in ranks if all(_holds(each, r.versions) for each in conditions)]:
            exposed = dict.fromkeys(r.host for r in affected if protection not in r.protections)
            found.append(replace(fault, exposed=list(exposed)))
    return found


def judge_faults(known: list[Fault]) -> Iterator[Finding]:
    exposed = [fault for fault in known if fault.exposed]
    for guard in dict.fromkeys(fault.guard for fault in exposed if fault.guard):
        its = [fault for fault in exposed if fault.guard == guard]
        hosts = list(dict.fromkeys(host for fault in its for host in fault.exposed))
        yield Finding(
            WARNING,
            "faults",
            f"the guard {guard} is off on {listed(hosts)}: {'; '.join(f.text for f in its)}",
            "Take it out of --no-guard and LAUNCH_SAFE_NO_GUARD. If it is in neither, see that "
            "Python gets the PYTHONPATH that launch-safe sets.",
            hosts,
        )
    for fault in exposed:
        if not fault.guard:
            text = f"with {fault.applies_to} on {listed(fault.exposed)}, {fault.text}"
            yield Finding(WARNING, "faults", text, fault.fix or "", fault.exposed)
