"""Runs a test's body where it has a real network file system.

    @on("sshfs", "nfs4")
    def test_something(fs): ...

The body runs in a process with namespaces of its own and no route out. For NFS, that process is in
a User-Mode Linux guest, so the machine's kernel needs no NFS. The guest sees the machine's files,
and runs this module, which imports torch once for all of its tests.
"""

import contextlib
import importlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
from cluster import SYSTEM_PATH
from filesystems import KINDS, NEW_HOSTNAME, NEW_MOUNTS, NEW_NETWORK, NEW_PIDS, Nfs, run, unshare
from harness import ROOT, need, until

TIMEOUT = 540
_NAMES = {
    "hosts": "127.0.0.1 localhost server n0 n1\n::ffff:127.0.0.1 localhost\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\nservices: files\nprotocols: files\n",
}


def _suits_the_guest():
    """User-Mode Linux is for x86, and Debian's has no room for the registers of Intel's AMX."""
    info = Path("/proc/cpuinfo")
    return os.uname().machine == "x86_64" and info.exists() and "amx_tile" not in info.read_text()


def on(*kinds, quick=None):
    """Make a test for each of these `KINDS`. `quick` names one of NFS for `make test` to run."""
    quick = quick if _suits_the_guest() else None

    def decorate(body):
        marks = {kind: [] if kind == quick else [pytest.mark.sites] for kind in kinds}

        @pytest.mark.slow
        @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
        @pytest.mark.parametrize("kind", [pytest.param(k, marks=marks[k]) for k in kinds])
        def test(kind, request, tmp_path):
            maker = KINDS[kind][0]
            missing = [str(p) for p in maker.programs if not shutil.which(p, path=SYSTEM_PATH)]
            need(not missing, f"{kind} needs {', '.join(missing)}: run slurm/install-sites")
            need(os.geteuid() == 0, "a real file system needs root, to make namespaces")
            if maker is Nfs:
                passed = request.getfixturevalue("guest").run(body, kind)
            else:
                passed = _isolated(body, kind, tmp_path, NEW_NETWORK)
            if not passed:
                pytest.fail(f"it failed on {kind}: see the captured output", pytrace=False)

        test.body, test.__doc__ = body, body.__doc__
        return test

    return decorate


def fork(function):
    """Returns the child's pid. The child exits with 1 if `function` raises."""
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    code = 1
    try:
        function()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def succeeds(pid):
    return os.waitpid(pid, 0)[1] == 0


def _isolated(body, kind, scratch, network=0):
    """Whether the body passes. All that it starts ends with the first process of its namespace."""

    def outside():
        os.setpgid(0, 0)
        unshare(NEW_MOUNTS | NEW_PIDS | NEW_HOSTNAME | network)
        os._exit(0 if succeeds(fork(first)) else 1)

    def first():
        os.environ["PATH"] += f":{SYSTEM_PATH}"
        run("mount", "-n", "--make-rprivate", "/")
        run("mount", "-n", "-t", "proc", "proc", "/proc")
        for name, text in _NAMES.items():
            Path(scratch, name).write_text(text)
            run("mount", "-n", "--bind", Path(scratch, name), f"/etc/{name}")
        socket.sethostname("server")
        if network:
            run("ip", "link", "set", "lo", "up")
        maker, *options = KINDS[kind]
        body(maker(scratch, *options))

    pid = fork(outside)
    try:
        return succeeds(pid)
    except BaseException:
        os.killpg(pid, signal.SIGKILL)
        raise


class Guest:
    """It reads the name of a request from its console, and leaves the result beside the request."""

    def __init__(self, folder):
        self._folder, self._count = folder, 0
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        (folder / "run").write_text(
            f"cd '{folder}' && PYTHONPATH='{path}' exec '{sys.executable}' -m sandbox\n"
        )
        with (folder / "console").open("w") as console:
            self._process = subprocess.Popen(
                [
                    # The guest has several processes on the machine, which all end with this one.
                    *("unshare", "--pid", "--net", "--kill-child", "timeout", "1d", "linux.uml"),
                    *("mem=2G", "rootfstype=hostfs", "rw", "quiet", "con=null", "con0=fd:0,fd:1"),
                    *(f"uml_dir={folder}", f"FOLDER={folder}", f"init={ROOT}/slurm/nfs-guest-init"),
                ],
                env={"PATH": SYSTEM_PATH, "TMPDIR": "/dev/shm"},
                stdin=subprocess.PIPE,
                stdout=console,
                stderr=console,
            )
        self._await(folder / "ready")

    def _await(self, file):
        until(lambda: file.exists() or self._process.poll() is not None, TIMEOUT)
        assert file.exists(), f"the guest ended:\n{(self._folder / 'console').read_text()}"

    def run(self, body, kind):
        self._count += 1
        base = self._folder / str(self._count)
        base.write_text(json.dumps([body.__module__, body.__name__, kind]))
        self._process.stdin.write(f"{base.name}\n".encode())
        self._process.stdin.flush()
        try:
            self._await(base.with_suffix(".done"))
        finally:
            with contextlib.suppress(FileNotFoundError):
                print(base.with_suffix(".log").read_text(errors="replace"))
        return base.with_suffix(".passed").exists()

    def close(self):
        self._process.kill()
        self._process.communicate()


def _serve_in_guest():
    Path("ready").touch()
    for line in sys.stdin:
        base = Path(line.strip())
        with base.with_suffix(".log").open("a") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        module, name, kind = json.loads(base.read_text())
        body = getattr(importlib.import_module(module), name).body
        if _isolated(body, kind, tempfile.mkdtemp(dir="/run")):
            base.with_suffix(".passed").touch()
        base.with_suffix(".done").touch()


if __name__ == "__main__":
    _serve_in_guest()
