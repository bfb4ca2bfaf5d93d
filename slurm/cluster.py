#!/usr/bin/env python3
"""A real Slurm and Open MPI cluster on one machine: a login host and three nodes.

    cluster.py up DIR
    cluster.py run DIR [--host n1] -- COMMAND...
    cluster.py kill|revive DIR --host n2
    cluster.py down DIR

Every process lives in one PID namespace, so ending its first process ends the cluster and
frees its mounts and links. Every file lives in DIR. `cluster_init.py` builds the hosts.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

NODES = ("n1", "n2", "n3")
HOSTS = ("login", *NODES)
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PROGRAMS = "slurmctld slurmd srun munged mpirun sshd ssh-keygen bindfs ip unshare nsenter".split()
MARKER = "launch-safe-cluster"
START_TIMEOUT = 60
IN_SERVICE = ("idle", "mix", "alloc")
# Linux allows a Unix socket's path 107 bytes, and slurmd puts its sockets under DIR.
MAX_PATH = 64


class ClusterError(Exception):
    """The cluster cannot do what was asked."""


def unavailable() -> str | None:
    """Why this machine cannot run the cluster, or None if it can."""
    if os.geteuid() != 0:
        return "the test cluster needs root, to make namespaces"
    missing = [name for name in PROGRAMS if not shutil.which(name, path=SYSTEM_PATH)]
    if missing:
        return f"the test cluster needs {', '.join(missing)}: run slurm/install-packages"
    if not os.path.exists("/dev/fuse"):
        return "the test cluster needs /dev/fuse for its lagging disk"
    return None


def _start_time(pid: int) -> str | None:
    """With its pid, names one process for good. None once it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]


class Cluster:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).resolve()
        self.shared = self.root / "shared"
        self.private = self.root / "private"
        self.lagging = self.root / "lagging"
        self.lagging_source = self.root / "lagging-source"
        self.etc = self.root / "etc"

    def host_files(self, host: str) -> Path:
        return self.root / "hosts" / host

    def private_of(self, host: str) -> Path:
        """Where the disk that `host` mounts at `private` can be read from outside."""
        return self.host_files(host) / "private"

    def address(self, host: str) -> str:
        return f"10.77.0.{10 + HOSTS.index(host)}"

    def settings(self) -> dict[str, str]:
        """The variables that every shell in the cluster needs, over ssh too."""
        return {
            "SLURM_CONF": str(self.etc / "slurm" / "slurm.conf"),
            "HOME": str(self.shared / "home"),
            "TMPDIR": "/run/tmp",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }

    def environment(self, base: Mapping[str, str] = os.environ) -> dict[str, str]:
        """`base`, cut off from any scheduler that the caller runs under."""
        foreign = ("SLURM", "SRUN_", "SBATCH_", "SALLOC_", "OMPI_", "PMI", "SSH_", "XDG_")
        return {k: v for k, v in base.items() if not k.startswith(foreign)} | self.settings()

    def command(
        self, argv: Sequence[str], host: str = "login", cwd: Path | None = None
    ) -> list[str]:
        """The command line that runs `argv` on `host`. Give it `environment()`."""
        init = self._init_pid()
        if init is None:
            raise ClusterError(f"no cluster is up in {self.root}: run `cluster.py up` first")
        holder = json.loads((self.root / "hosts.json").read_text())[host]
        return [
            *("nsenter", f"--target={init}", "--pid", "--mount"),
            *("nsenter", f"--target={holder}", "--mount", "--net", "--uts", "--ipc"),
            *("env", f"--chdir={cwd or self.shared}", *argv),
        ]

    def up(self) -> None:
        if reason := unavailable():
            raise ClusterError(reason)
        if not re.fullmatch(rf"[\w./-]{{1,{MAX_PATH}}}", str(self.root), re.ASCII):
            raise ClusterError(
                f"{self.root} cannot go into slurm.conf: use at most {MAX_PATH} letters, "
                "digits and ./_-"
            )
        self.root.mkdir(parents=True, exist_ok=True)
        if any(self.root.iterdir()):
            raise ClusterError(f"{self.root} is not empty: take it down, or name a new folder")
        (self.root / MARKER).touch()
        try:
            self._start()
        except BaseException:
            self.down()
            raise

    def _start(self) -> None:
        log = self.root / "init.log"
        with log.open("w") as output:
            unshare = subprocess.Popen(
                "unshare --pid --fork --kill-child --mount-proc --net --uts --ipc".split()
                + [sys.executable, "-B", str(Path(__file__).with_name("cluster_init.py"))]
                + [str(self.root)],
                env={"PATH": SYSTEM_PATH, **self.settings()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        deadline = time.monotonic() + START_TIMEOUT
        while not (self.root / "hosts.json").exists():
            if unshare.poll() is not None or time.monotonic() > deadline:
                unshare.kill()
                raise ClusterError(f"the cluster did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.05)
        init = int(subprocess.check_output(["pgrep", "-P", str(unshare.pid)]))
        (self.root / MARKER).write_text(f"{init} {_start_time(init)}")

    def _run(self, host: str, line: str) -> str:
        argv = self.command(["bash", "-c", line], host)
        return subprocess.check_output(argv, env=self.environment(), text=True)

    def _processes(self, node: str) -> list[int]:
        """Slurm's daemons on a node and all that they run, without what makes it a host."""
        own, found = self._run(node, "readlink /proc/self/ns/uts").strip(), []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(folder / "ns/uts") == own:
                    argv = (folder / "cmdline").read_bytes()
                    if not argv.startswith(
                        (b"sleep\0infinity", b"bindfs", b"sshd", b"/usr/sbin/sshd")
                    ):
                        found.append(int(folder.name))
        return found

    def signal_node(self, node: str, number: int) -> None:
        sent: set[int] = set()
        while new := set(self._processes(node)) - sent:  # They may be forking.
            for pid in new:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            sent |= new

    def cut_off(self, node: str) -> None:
        """Unplug a node and freeze it. It keeps its disks. Slurm takes 5 minutes to notice."""
        if node not in NODES:
            raise ClusterError(f"{node} is no node: name one of {', '.join(NODES)} with --host")
        self._run("login", f"ip link set {node} nomaster")
        self.signal_node(node, signal.SIGSTOP)

    def kill(self, node: str) -> None:
        """Do what a power cut does: its peers see no connection close."""
        self.cut_off(node)
        self.signal_node(node, signal.SIGKILL)

    def revive(self, node: str) -> None:
        """Start a node anew, and wait until Slurm has it back."""
        self.kill(node)
        down = f"scontrol update NodeName={node} State=DOWN Reason=revive"
        self._run("login", f"{down}; ip link set {node} master eth0; ip neigh flush all")
        self._run(node, f"rm -r {self.root}/spool/{node}/*; slurmd -c -N {node}")
        for host in NODES:
            self._run(host, "ip neigh flush all")
        self._run("login", f"scontrol update NodeName={node} State=RESUME 2>/dev/null; true")
        deadline = time.monotonic() + START_TIMEOUT
        while self._run("login", f"sinfo -h -p all -n {node} -o %t").strip() not in IN_SERVICE:
            if time.monotonic() > deadline:
                raise ClusterError(f"{node} has not come back: see {self.root}/log")
            time.sleep(0.1)

    def _init_pid(self) -> int | None:
        try:
            pid, started = (self.root / MARKER).read_text().split()
        except (OSError, ValueError):
            return None
        return int(pid) if _start_time(int(pid)) == started else None

    def down(self) -> None:
        if not self.root.exists():
            return
        if not (self.root / MARKER).exists():
            raise ClusterError(f"{self.root} is not a cluster's folder: it is left as it is")
        if init := self._init_pid():
            os.kill(init, signal.SIGKILL)
            deadline = time.monotonic() + START_TIMEOUT
            while self._init_pid():
                if time.monotonic() > deadline:
                    raise ClusterError(f"the cluster's first process, {init}, does not end")
                time.sleep(0.05)
        shutil.rmtree(self.root)


def main(argv: list[str]) -> None:
    split = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("up", "run", "kill", "revive", "down"))
    parser.add_argument("dir")
    parser.add_argument("--host", choices=HOSTS, default="login")
    args = parser.parse_args(argv[:split])
    cluster = Cluster(args.dir)
    if args.action == "up":
        cluster.up()
        print(f"{', '.join(HOSTS)} are up, with disks shared, private, lagging in {cluster.root}")
    elif args.action == "down":
        cluster.down()
    elif args.action == "kill":
        cluster.kill(args.host)
    elif args.action == "revive":
        cluster.revive(args.host)
    else:
        command = cluster.command(argv[split + 1 :] or ["bash"], args.host)
        os.execvpe(command[0], command, cluster.environment())


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except ClusterError as error:
        sys.exit(f"cluster: {error}")
