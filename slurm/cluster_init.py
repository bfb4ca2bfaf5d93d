"""The first process of the test cluster: writes its settings, builds its hosts, reaps orphans.

It starts in fresh PID, mount, network and UTS namespaces, so nothing here reaches the machine.
"""

from __future__ import annotations

import json
import os
import re
import stat
import subprocess
import sys
import time
from pathlib import Path

from cluster import HOSTS, NODES, Cluster

GPUS_PER_NODE = 2
LAG_SECONDS = 3

SLURM_CONF = """\
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthType=auth/munge
# A requeued job waits for its credential to expire.
AuthInfo=socket={root}/munge/socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
StateSaveLocation={root}/spool/controller
SlurmdSpoolDir={root}/spool/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmctldLogFile={root}/log/slurmctld.log
SlurmdLogFile={root}/log/slurmd-%n.log
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=DEFAULT Nodes=ALL MaxTime=INFINITE State=UP PriorityTier=1
PartitionName=all Default=YES PreemptMode=OFF
# A job in `high` that needs their nodes preempts the jobs in `low`.
PartitionName=low PreemptMode=REQUEUE GraceTime=30
PartitionName=high PreemptMode=OFF PriorityTier=2
"""

SSHD_CONFIG = """\
HostKey {etc}/key
AuthorizedKeysFile {etc}/key.pub
PermitRootLogin prohibit-password
PasswordAuthentication no
StrictModes no
UsePAM no
PidFile none
SetEnv {settings}
"""

SSH_CONFIG = """\
IdentityFile {etc}/key
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
BatchMode yes
LogLevel ERROR
"""


def write_settings(cluster: Cluster) -> None:
    root, etc = cluster.root, cluster.etc
    for name in "shared/home private lagging lagging-source etc/slurm log munge dev spool".split():
        (root / name).mkdir(parents=True)
    for index in range(GPUS_PER_NODE):
        # Slurm wants a device file for each GPU. These numbers are set aside for local use.
        os.mknod(root / f"dev/gpu{index}", stat.S_IFCHR | 0o600, os.makedev(240, index))
    nodes = "\n".join(
        f"NodeName={node} NodeAddr={cluster.address(node)} CPUs=8 Gres=gpu:{GPUS_PER_NODE}"
        for node in NODES
    )
    settings = cluster.settings()
    files = {
        "slurm/slurm.conf": SLURM_CONF.format(root=root, nodes=nodes),
        "slurm/gres.conf": f"Name=gpu File={root}/dev/gpu[0-{GPUS_PER_NODE - 1}]\n",
        "sshd_config": SSHD_CONFIG.format(
            etc=etc, settings=" ".join(f"{name}={value}" for name, value in settings.items())
        ),
        "ssh_config": SSH_CONFIG.format(etc=etc),
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
        # Root gets a home inside the cluster, so ssh and bash read none of the machine's files.
        "passwd": re.sub(
            r"(?m)^root:.*$",
            f"root:*:0:0:root:{settings['HOME']}:/bin/bash",
            Path("/etc/passwd").read_text(),
        ),
    }
    for name, text in files.items():
        (etc / name).write_text(text)
    (etc / "munge.key").write_bytes(os.urandom(128))
    (etc / "munge.key").chmod(0o600)
    subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", etc / "key"], check=True)


class Host:
    """A set of namespaces, kept alive by one sleeping process."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster, self.name = cluster, name
        network = [] if name == "login" else ["--net"]
        holder = subprocess.Popen(
            ["unshare", "--mount", "--uts", "--ipc", *network]
            + ["sh", "-c", "echo; exec sleep infinity"],
            stdout=subprocess.PIPE,
        )
        assert holder.stdout
        holder.stdout.readline()
        self.pid = holder.pid
        self._enter = ["nsenter", f"--target={self.pid}", "--mount", "--net", "--uts", "--ipc"]

    def run(self, *argv: str | Path) -> str:
        return subprocess.check_output([*self._enter, *argv], text=True)

    def serve(self, *argv: str | Path) -> None:
        subprocess.Popen([*self._enter, *argv])

    def ip(self, *commands: str) -> None:
        for command in commands:
            self.run("ip", *command.split())

    def mount_disks(self) -> None:
        cluster, own = self.cluster, self.cluster.host_files(self.name)
        cluster.private_of(self.name).mkdir(parents=True)
        (own / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{cluster.address(h)} {h}\n" for h in HOSTS)
        )
        for source, target in (
            (own / "hosts", "/etc/hosts"),
            (cluster.etc / "nsswitch.conf", "/etc/nsswitch.conf"),
            (cluster.etc / "passwd", "/etc/passwd"),
            (cluster.etc / "ssh_config", "/etc/ssh/ssh_config"),
            (cluster.etc / "slurm", "/etc/slurm"),
            (cluster.private_of(self.name), str(cluster.private)),
        ):
            self.run("mount", "--no-mtab", "--bind", source, target)
        for target in ("/run", "/dev/shm"):
            self.run("mount", "--no-mtab", "-t", "tmpfs", "tmpfs", target)
        self.run("mkdir", "/run/sshd", "/run/tmp")
        lag = ",".join(f"{kind}_timeout={LAG_SECONDS}" for kind in ("negative", "entry", "attr"))
        self.run("bindfs", "-o", lag, cluster.lagging_source, cluster.lagging)

    def connect(self, login: Host) -> None:
        self.run("hostname", self.name)
        # mgmt0 comes first and leads nowhere. It has no address until a test gives it one.
        self.ip("link set lo up", "link add mgmt0 type veth peer name mgmt0-end")
        if self is login:
            self.ip("link add eth0 type bridge")
        else:
            self.ip(f"link add eth0 type veth peer name {self.name} netns {login.pid}")
            login.ip(f"link set {self.name} master eth0 up")
        self.ip(f"addr add {self.cluster.address(self.name)}/24 dev eth0", "link set eth0 up")


def start_daemons(cluster: Cluster, hosts: dict[str, Host]) -> None:
    login, munge = hosts["login"], cluster.root / "munge"
    login.run(
        *("munged", "--force", f"--key-file={cluster.etc}/munge.key"),
        *(f"--{name}-file={munge}/{name}" for name in ("pid", "log", "seed")),
        f"--socket={munge}/socket",
    )
    login.serve("slurmctld", "-D")
    for name, host in hosts.items():
        host.run("/usr/sbin/sshd", "-f", cluster.etc / "sshd_config")
        if name in NODES:
            host.serve("slurmd", "-D", "-N", name)
    while login.run("sinfo", "--noheader", "--format=%D %t").split() != [str(len(NODES)), "idle"]:
        time.sleep(0.1)


def main(root: str) -> None:
    cluster = Cluster(root)
    write_settings(cluster)
    hosts = {name: Host(cluster, name) for name in HOSTS}
    for host in hosts.values():
        host.mount_disks()
        host.connect(hosts["login"])
    start_daemons(cluster, hosts)
    ready = cluster.root / "hosts.tmp"
    ready.write_text(json.dumps({name: host.pid for name, host in hosts.items()}))
    ready.rename(cluster.root / "hosts.json")
    while True:
        os.wait()


if __name__ == "__main__":
    main(sys.argv[1])
