"""Finds out which of a Slurm job's nodes still work, and which others could replace a bad one.

What Slurm does when a node stops answering, which takes it `SlurmdTimeout` to notice:

- Without `--no-kill`, it requeues the job, or ends one that may not be requeued.
- With it, the node leaves the job's NodeList, its steps are killed, and nothing else happens. That
  holds for the batch host too: the job then keeps its other nodes, with no script, until its limit.
- A step's resources stay taken until all its nodes have reported, so the next needs `--overlap`.
"""

from __future__ import annotations

import contextlib
import re
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Sequence

from launch_safe.cluster import base
from launch_safe.cluster.slurm.job import ERRORS, Job
from launch_safe.protocol.plan import Environment
from launch_safe.topology.hosts import expand_hostlist
from launch_safe.util.log import debug

_PROBE_TIMEOUT = 20.0  # twice Slurm's default MessageTimeout
_PROBES_AT_ONCE = 64
# Slurm's other variables describe the job's tasks, and srun would read them as flags.
_KEPT = re.compile(r"SLURM_(JOB_ID|CONF.*|JWT|RESTART_COUNT|OPEN_MODE|ARRAY_.*)|(?!SLURM_|SRUN_).*")
_NO_KILL = re.compile(r"(?m)^#SBATCH\b[^#\n]*\s(?:-k|--no-k(?:i|il|ill)?)(?=\s|$)")
# As sinfo abbreviates them. A `*` after any state means that the node does not answer.
_FAILED = ("down", "fail")
_IN_SERVICE = ("idle", "mix", "alloc", "comp", "resv", "plnd")


def listed_in(job: Job, field: str) -> list[str]:
    return expand_hostlist(job.get(field, "").replace("(null)", ""))


def outlives_nodes(env: Environment) -> bool:
    """Ask whether the batch script has `--no-kill`. Slurm does not show sbatch's own flags."""
    if env.get("SBATCH_NO_KILL", "off").lower() not in ("off", "no"):
        return True
    with contextlib.suppress(*ERRORS):
        script = base.run(["scontrol", "write", "batch_script", env["SLURM_JOB_ID"], "-"], env)
        return bool(_NO_KILL.search(script))
    return False


def side_step(env: Environment, nodes: Sequence[str]) -> base.Start:
    """Return the srun for one small task on each node, which takes nothing from other steps."""
    own = {k: v for k, v in env.items() if _KEPT.fullmatch(k)}
    counts = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={','.join(nodes)}"]
    shares = ["--overlap", "--gres=none", "--mem=0", "--mpi=none", "--cpu-bind=none"]
    return ["srun", "--quiet", "--job-name=launch-safe", "--export=ALL", *counts, *shares], own


def answering(env: Environment, nodes: Sequence[str]) -> set[str]:
    """Return the nodes that can run a task now."""
    found = _probe(env, [nodes]) if nodes else set()
    missing = [node for node in nodes if node not in found]
    # Slurm passes a step's start from node to node, so one that is lost holds up others.
    for first in range(0, len(missing), _PROBES_AT_ONCE):
        found |= _probe(env, [[node] for node in missing[first : first + _PROBES_AT_ONCE]])
    debug("of %d nodes, %d answer", len(nodes), len(found))
    return found


def _probe(env: Environment, groups: Sequence[Sequence[str]]) -> set[str]:
    """Run a step on each group of nodes, side by side, and return the nodes that it ran on."""
    give_up, steps = time.monotonic() + _PROBE_TIMEOUT, []
    with tempfile.TemporaryFile("a+", errors="replace") as names:
        for group in groups:
            srun, own = side_step(env, group)
            argv = [*srun, "--kill-on-bad-exit=0", "/bin/sh", "-c", 'echo "$SLURMD_NODENAME"']
            quiet = subprocess.DEVNULL
            steps.append(subprocess.Popen(argv, env=own, stdin=quiet, stdout=names, stderr=quiet))
        for step in steps:
            try:
                step.wait(max(give_up - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                step.kill()  # srun has a child that then cancels the step.
                step.wait()
        names.seek(0)
        return set(names.read().split()) & {node for group in groups for node in group}


def _describe(env: Environment, *choice: str) -> dict[str, tuple[str, str]]:
    """Return each node's state, and its CPUs, GPUs and features as one text."""
    listing = base.run(["sinfo", "--noheader", "--Node", "--format=%N %t %c %G %f", *choice], env)
    rows = (line.split(maxsplit=2) for line in listing.splitlines())
    # `gpu:8(S:0-1)` names the sockets, which may differ between equal nodes.
    return {name: (state, re.sub(r"\(S:.*?\)", "", kind)) for name, state, kind in rows}


def failed(env: Environment, hosts: Sequence[str]) -> list[str]:
    """Ask which of these hosts Slurm has given up, and return its names for them."""
    nodes = dict.fromkeys([*hosts, *(host.partition(".")[0] for host in hosts)])
    with contextlib.suppress(*ERRORS):
        found = _describe(env, "--all", f"--nodes={','.join(nodes)}").items()
        return [name for name, (state, _) in found if state.startswith(_FAILED) or "*" in state]
    return []


def replaceable(job: Job, bad: Collection[str]) -> list[str]:
    """Return those of `bad` that the job can do without: it must not wait in the queue for ever.

    For each, its partition needs another node of the same kind that is in service.
    """
    if not bad or "HetJobId" in job:
        return []
    with contextlib.suppress(*ERRORS):
        known = _describe(job.env, f"--partition={job['Partition']}")
        own = expand_hostlist(job.env.get("SLURM_JOB_NODELIST", ""))
        taken = {*own, *bad, *listed_in(job, "ExcNodeList")}
        if reservation := job.get("Reservation", "").replace("(null)", ""):
            text = job.run(["scontrol", "show", "reservation", reservation], job.env)
            reserved = expand_hostlist(",".join(re.findall(r"\sNodes=(\S+)", text)))
            taken |= known.keys() - set(reserved)
        free = Counter(
            kind
            for name, (state, kind) in known.items()
            if name not in taken and state.startswith(_IN_SERVICE) and "*" not in state
        )
        fixed, chosen = {*listed_in(job, "ReqNodeList"), *listed_in(job, "ExcNodeList")}, []
        for node in bad:
            if node in known and node not in fixed and free[known[node][1]]:
                free[known[node][1]] -= 1
                chosen.append(node)
        return chosen
    return []
