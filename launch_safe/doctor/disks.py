"""Which folders matter, and what their measurements say."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator, Mapping

from launch_safe.checkpoint.disk import amount
from launch_safe.doctor.apart import within
from launch_safe.doctor.disk_probe import NOT_HELD, UNSUPPORTED
from launch_safe.doctor.findings import NOTE, PROBLEM, WARNING, Facts, Finding, hosts_by
from launch_safe.messages import listed

OUTPUT, HOME, HUB, DATASETS = "output", "hf_home", "hub_cache", "datasets_cache"
TITLES = {
    OUTPUT: "the output folder",
    HOME: "the Hugging Face cache",
    HUB: "the Hub cache",
    DATASETS: "the datasets cache",
}
_SETTING = {
    OUTPUT: "--output-dir",
    HOME: "HF_HOME",
    HUB: "HF_HUB_CACHE",
    DATASETS: "HF_DATASETS_CACHE",
}
_NOTICEABLE_LAG = 1.0
_CACHE_ROOM = 1e9


def caches(env: Mapping[str, str]) -> dict[str, str]:
    """As huggingface_hub and datasets find them."""
    base = env.get("XDG_CACHE_HOME") or "~/.cache"
    home = env.get("HF_HOME") or os.path.join(base, "huggingface")
    paths = {
        HOME: home,
        HUB: env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub",
        DATASETS: env.get("HF_DATASETS_CACHE") or f"{home}/datasets",
    }
    return {role: os.path.expandvars(os.path.expanduser(path)) for role, path in paths.items()}


def worth_measuring(paths: Mapping[str, str], timeout: float) -> list[str]:
    """A cache within HF_HOME is measured with it, unless a link leads it elsewhere."""

    def outside() -> list[str]:
        home, real = os.path.realpath(paths[HOME]), os.path.realpath
        return [role for role in (HUB, DATASETS) if os.path.dirname(real(paths[role])) != home]

    try:
        return [OUTPUT, HOME, *within(timeout, "looking for the Hugging Face cache", outside)]
    except OSError:
        return list(paths)


def summarise(role: str, nodes: list[Facts]) -> Facts:
    known = all(node["group"] is not None for node in nodes)
    groups = (
        sorted(hosts_by((node["group"], node["host"]) for node in nodes).items()) if known else []
    )
    sharing = "private" if len(groups) == len(nodes) else "partly shared"
    return {
        "role": role,
        "path": nodes[0]["path"],
        "sharing": {0: "unknown", 1: "shared"}.get(len(groups), sharing),
        "groups": [hosts for _, hosts in groups],
        "nodes": nodes,
    }


def judge(disk: Facts, min_free: float) -> Iterator[Finding]:
    role, nodes = disk["role"], disk["nodes"]
    is_output, setting = role == OUTPUT, _SETTING[role]

    def finding(severity: str, text: str, fix: str, hosts: list[str]) -> Finding:
        path = next((node["path"] for node in nodes if node["host"] in hosts), disk["path"])
        return Finding(severity, "disks", f"{TITLES[role]} {path} {text}", fix, hosts)

    failed = hosts_by(((n["errno"], n["error"]), n["host"]) for n in nodes if n["error"])
    for (number, error), hosts in failed.items():
        where = f"on {listed(hosts)} ({error})"
        if number in (errno.ENOSPC, errno.EDQUOT):
            fix = f"Free space or quota there, or point {setting} at another disk."
            yield finding(PROBLEM, f"is full {where}", fix, hosts)
        elif number == errno.ETIMEDOUT:
            fix = "Have the mount checked. If the disk is only busy, raise --timeout."
            yield finding(PROBLEM, f"is stuck {where}", fix, hosts)
        else:
            fix = f"Point {setting} at a folder that you can write."
            fix += "" if is_output else " As it is, only what it holds already can be used."
            severity = PROBLEM if is_output else WARNING
            yield finding(severity, f"cannot be written {where}", fix, hosts)

    needed = min_free * 1e9 if is_output else _CACHE_ROOM
    if tight := [
        n for n in nodes if not n["error"] and n["free"] is not None and n["free"] < needed
    ]:
        hosts, free = [n["host"] for n in tight], min(n["free"] for n in tight)
        text = f"has {amount(free)} free on {listed(hosts)}, which is under {amount(needed)}"
        fix = f"Free space there, or point {setting} at another disk."
        fix += " It needs room for one checkpoint more than the job keeps." if is_output else ""
        yield finding(PROBLEM if is_output else WARNING, text, fix, hosts)

    if late := [n for n in nodes if n["lag_exceeded"] or (n["lag"] or 0) >= _NOTICEABLE_LAG]:
        hosts, exceeded = [n["host"] for n in late], any(n["lag_exceeded"] for n in late)
        lag = f"{'more than ' if exceeded else ''}{max(n['lag'] for n in late):.1f} s"
        fix = (
            "The guards wait up to 65 s for a file, and your own code must wait too before it "
            "reads another node's. On NFS, the mount option lookupcache=positive ends this lag."
        )
        text = f"shows a new file {lag} late on {listed(hosts)}"
        yield finding(WARNING if exceeded else NOTE, text, fix, hosts)

    for state, text in (
        (NOT_HELD, "has file locks that do not hold across nodes, as seen on"),
        (UNSUPPORTED, "has no file locks on"),
    ):
        if hosts := [node["host"] for node in nodes if node["locks"] == state]:
            fix = (
                "Checkpoints need none. Do not rely on a lock there in your own code."
                if is_output
                else f"Download and map inside main_process_first, or point {setting} at a disk "
                "of the node. Lustre needs the mount option flock, and NFS local_lock=none."
            )
            yield finding(NOTE if is_output else WARNING, f"{text} {listed(hosts)}", fix, hosts)

    if disk["sharing"] in ("private", "partly shared"):
        fix = (
            "Checkpoints are copied between the disks. If the next job may get other nodes, or "
            "these are wiped, use a shared folder."
            if is_output
            else f"Each disk downloads its own copy. For one copy, point {setting} at a shared one."
        )
        yield finding(NOTE, f"is {disk['sharing']}: {len(disk['groups'])} disks", fix, [])
