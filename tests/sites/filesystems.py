"""Real network file systems, each with a server and a separate client for each of two nodes.

They are made inside a sandbox (see `sandbox.py`), whose end takes their processes and mounts away.
"""

import ctypes
import itertools
import os
import shutil
import socket
import subprocess
import threading
from pathlib import Path

from harness import SITES_BIN, until

NODES = 2
NEW_MOUNTS, NEW_HOSTNAME, NEW_PIDS, NEW_NETWORK = 0x20000, 0x4000000, 0x20000000, 0x40000000
_BIND = 0x1000
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def unshare(flags):
    _checked(_libc.unshare(flags))


def run(*argv):
    subprocess.run(argv, check=True, stdin=subprocess.DEVNULL)


class FileSystem:
    """`views` has each node's mount point. `scratch` is a folder on a local disk."""

    programs = ()

    def __init__(self, scratch):
        self.scratch = Path(scratch)
        self.path = self.scratch / "mnt"
        self.path.mkdir()
        self._numbers, self._clients = itertools.count(), {}
        self._serve()
        self.views = [self.mount(node) for node in range(NODES)]

    def folders(self, name="out"):
        """One folder of the server, as each node sees it."""
        return [view / name for view in self.views]

    def mount(self, node=0):
        """A new client, which has nothing cached."""
        view = self.scratch / f"view{next(self._numbers)}"
        view.mkdir()
        self._clients[view] = self._mount(view, node)
        until(lambda: os.path.ismount(view))
        return view

    def enter(self, node):
        """Make the calling process that node: it gets its host name, and its mount at `path`."""
        unshare(NEW_MOUNTS | NEW_HOSTNAME)
        socket.sethostname(f"n{node}")
        _checked(_libc.mount(bytes(self.views[node]), bytes(self.path), None, _BIND, None))

    def kill_client(self, node):
        """End a FUSE client, as the loss of its node does."""
        self._clients[self.views[node]].kill()

    def _start(self, *argv, **streams):
        """With no variable of the caller's, so with no proxy and no credentials but the test's."""
        env = {"PATH": os.environ["PATH"], "HOME": str(self.scratch)}
        with (self.scratch / "daemons.log").open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | streams
            return subprocess.Popen(argv, env=env, cwd=self.scratch, **streams)


class Nfs(FileSystem):
    """Linux's own client and server, in the guest that `slurm/nfs-guest-init` sets up."""

    programs = ("linux.uml", "rpc.nfsd", "modprobe", "mkfs.ext4", "setquota")
    _EXPORT = Path("/run/export")

    def __init__(self, scratch, options):
        self._options = options
        super().__init__(scratch)

    def _serve(self):
        self.server = self._EXPORT / self.scratch.name
        self.server.mkdir()
        shutil.chown(self.server, "nobody")
        run("setquota", "nobody", "0", "0", "0", "0", self._EXPORT)

    def _mount(self, view, node):
        root = self._EXPORT if "vers=3" in self._options else ""
        source = f"10.78.{node}.1:{root}/{self.server.name}"
        # An NFS 4 server tells its clients apart by their host names.
        line = f'hostname n{node} && exec mount -n -t nfs -o nosharecache,{self._options} "$@"'
        run(
            "nsenter",
            f"--net=/run/netns/n{node}",
            "unshare",
            "--uts",
            "sh",
            "-c",
            line,
            "-",
            source,
            view,
        )

    def leave_room(self, size):
        """Set a quota that allows `size` more bytes."""
        used = int(subprocess.check_output(["du", "-sk", self._EXPORT]).split()[0])
        run("setquota", "nobody", "0", str(used + size // 1024), "0", "0", self._EXPORT)


class Sshfs(FileSystem):
    """OpenSSH's SFTP server, joined to sshfs by a socket in place of ssh."""

    programs = ("sshfs", "/usr/lib/openssh/sftp-server")

    def _serve(self):
        self.server = self.scratch / "server"
        self.server.mkdir()
        run("mount", "-n", "-t", "tmpfs", "tmpfs", self.server)

    def _mount(self, view, node):
        near, far = socket.socketpair()
        with near, far:
            self._start(self.programs[1], stdin=far, stdout=far)
            command = ("sshfs", "-f", "-o", "passive", f":{self.server}", view)
            return self._start(*command, stdin=near, stdout=near)

    def leave_room(self, size):
        """Shrink the server's disk, so that it takes `size` more bytes."""
        total = shutil.disk_usage(self.server).used + size
        run("mount", "-n", "-o", f"remount,size={total}", self.server)


class Gluster(FileSystem):
    """A volume that is distributed over two bricks."""

    programs = ("glusterd", "glusterfs")
    _ADDRESS = "10.78.0.1"  # It takes no brick on a loopback address.

    def _serve(self):
        for folder in ("/run", "/var/lib/glusterd", "/var/log/glusterfs"):
            run("mount", "-n", "-t", "tmpfs", "tmpfs", folder)
        run("ip", "link", "add", "eth0", "up", "type", "bridge")
        run("ip", "address", "add", f"{self._ADDRESS}/24", "dev", "eth0")
        self._start("glusterd", "--no-daemon")
        until(lambda: self._start("gluster", "volume", "list").wait() == 0)
        bricks = [f"{self._ADDRESS}:{self.scratch}/brick{number}" for number in range(2)]
        run("gluster", "--mode=script", "volume", "create", "test", *bricks, "force")
        run("gluster", "--mode=script", "volume", "start", "test")

    def _mount(self, view, node):
        server = f"--volfile-server={self._ADDRESS}"
        return self._start("glusterfs", "--no-daemon", server, "--volfile-id=test", view)


class ObjectStore(FileSystem):
    """SeaweedFS, which speaks S3. Clients reach it through a relay that a test can watch."""

    _PORT, _KEY, _SECRET = 8333, "test", "test-secret"
    # Called with the bytes that a client sends, before the server gets them. False drops them.
    on_request = staticmethod(lambda data: True)

    def _serve(self):
        (self.scratch / "objects").mkdir()
        (self.scratch / "s3.json").write_text(
            '{"identities": [{"name": "test", "actions": ["Admin"], "credentials": '
            f'[{{"accessKey": "{self._KEY}", "secretKey": "{self._SECRET}"}}]}}]}}'
        )
        self._start(
            *(SITES_BIN / "weed", "server", "-dir=objects", "-ip=127.0.0.1", "-master.peers=none"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=40"),
            *("-s3", f"-s3.port={self._PORT}", "-s3.config=s3.json"),
        )
        listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (self.scratch / "rclone.conf").write_text(
            f"[store]\ntype = s3\nprovider = SeaweedFS\nenv_auth = false\nendpoint = {self.endpoint}\n"
            f"access_key_id = {self._KEY}\nsecret_access_key = {self._SECRET}\n"
        )
        until(self._listens)
        threading.Thread(target=self._relay, args=[listener], daemon=True).start()
        until(lambda: self._rclone("mkdir", "store:bucket").wait() == 0)
        # The server makes its volumes at the first upload, which takes seconds.
        assert self._rclone("copy", "s3.json", "store:bucket/first").wait() == 0

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._PORT)) == 0

    def _rclone(self, *arguments):
        return self._start(SITES_BIN / "rclone", "--config=rclone.conf", *arguments)

    def _relay(self, listener):
        while True:
            client, _ = listener.accept()
            server = socket.create_connection(("127.0.0.1", self._PORT))
            for ends in ((client, server, True), (server, client, False)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, is_request):
        try:
            while (data := source.recv(1 << 16)) and (not is_request or self.on_request(data)):
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass  # The client was killed.


class S3fs(ObjectStore):
    programs = ("s3fs", SITES_BIN / "weed", SITES_BIN / "rclone")

    def _mount(self, view, node):
        password = self.scratch / "password"
        password.touch(0o600)
        password.write_text(f"{self._KEY}:{self._SECRET}\n")
        options = f"passwd_file={password},url={self.endpoint},use_path_request_style"
        return self._start("s3fs", "bucket", view, "-f", "-o", options)


class Rclone(ObjectStore):
    """By default it keeps a listing for 5 minutes, and uploads a file 5 s after it is closed."""

    programs = ("fusermount3", SITES_BIN / "weed", SITES_BIN / "rclone")

    def _mount(self, view, node):
        cache = f"--cache-dir={view}-cache"
        return self._rclone("mount", "store:bucket", view, "--vfs-cache-mode=writes", cache)


KINDS = {
    "nfs3": (Nfs, "vers=3,nolock"),
    "nfs4": (Nfs, "vers=4.2"),
    "nfs3-cached": (Nfs, "vers=3,nolock,actimeo=600"),
    "nfs4-cached": (Nfs, "vers=4.2,actimeo=600"),
    "sshfs": (Sshfs,),
    "gluster": (Gluster,),
    "s3fs": (S3fs,),
    "rclone": (Rclone,),
}
