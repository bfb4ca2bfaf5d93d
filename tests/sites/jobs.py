"""Jobs on the two nodes of a real file system."""

import json
import socket
import threading
import time
from dataclasses import replace

import light
from filesystems import NODES
from harness import Site
from light import COMMON, LightJob, assignment, own_files
from sandbox import fork, succeeds

from launch_safe.checkpoint import storage_groups
from launch_safe.distributed.job import Job, publish_layout
from launch_safe.distributed.store import Store
from launch_safe.protocol.codec import Key
from launch_safe.protocol.config import JobConfig


def light_job(fs, name="out", **settings):
    return LightJob(fs.folders(name), (0,) * NODES, fs.scratch / "log", **settings)


def run(job):
    codes = job.run(timeout=120)
    assert not any(codes), f"the ranks exited with {codes}"
    return job


def resumed(job, **settings):
    """Runs a successor of the job, and returns the one text that all its ranks have read."""
    events = run(replace(job, **{"steps": (), "stop": None} | settings)).events("resumed")
    texts = {text for event in events for text in event["resumed"]}
    assert (len(events), len(texts)) == (job.size, 1), f"the ranks resumed from {events}"
    return texts.pop()


def on_server(fs, job):
    """For each checkpoint, the texts of its files as a new client reads them."""

    def text(path):
        try:
            return light.read(path)
        except Exception as error:
            return f"{path.name}: {error!r}"

    files = [*COMMON, *(name for rank in range(job.size) for name in own_files(rank))]
    _view, *name = job.folders[0].relative_to(fs.scratch).parts
    folder = fs.mount().joinpath(*name)
    return {c.name: {text(c / name) for name in files} for c in folder.glob("checkpoint-*")}


def measure(fs, path):
    """Which kind of disk the nodes' launchers take `path` for, and the seconds that they need."""
    listener = socket.create_server(("127.0.0.1", 0))
    port, result = listener.getsockname()[1], fs.scratch / "measured"

    def node(number):
        fs.enter(number)
        if number == 0:
            store = Store.host(listener)
            publish_layout(store, [assignment(node, 1) for node in range(NODES)])
        client = Store.connect("127.0.0.1", port)
        client.barrier(Key[bool]("start"), NODES)
        threading.Thread(
            target=storage_groups.serve, args=[client, number, NODES], daemon=True
        ).start()
        job = Job(JobConfig("127.0.0.1", port, 0, NODES, number, NODES, number, NODES), number)
        start = time.monotonic()
        groups = storage_groups.measure(job, path)
        if number == 0:
            result.write_text(json.dumps([groups and groups.kind, time.monotonic() - start]))
        job.root.arrive(end := Key[bool]("end"), NODES)
        if number == 0:
            job.root.fetch(end)

    with listener:
        pids = [fork(lambda n=number: node(n)) for number in range(NODES)]
    assert all(map(succeeds, pids))
    return json.loads(result.read_text())


class Nodes(Site):
    """Shell lines on the nodes `0` and `1`, where `$MOUNT` is that node's own mount."""

    def __init__(self, fs):
        super().__init__(fs.scratch)
        self._fs = fs
        self.env["MOUNT"] = str(fs.path)

    def _command(self, line, host):
        enter = f"hostname n{host} && mount -n --bind {self._fs.views[host]} $MOUNT"
        return ["unshare", "--mount", "--uts", "bash", "-c", f"{enter} && {line}"], self.env

    def train(self, code=0, launcher="launch-safe", **runs):
        """One rank on each node runs `scripts/trainer.py`. Returns the output and the records."""
        wiring = f"--num_machines {NODES} --num_processes {NODES} --main_process_ip 127.0.0.1"
        script = " ".join(["$S/trainer.py", *(f"'{n}={json.dumps(r)}'" for n, r in runs.items())])
        line = f"GLOO_SOCKET_IFNAME=lo {launcher} {wiring} --main_process_port 29611"
        started = [self.start(f"{line} --machine_rank {n} {script}", n) for n in range(NODES)]
        text = "".join(launcher.wait(code, timeout=500).text for launcher in started)
        return text, self.records(clear=True)
