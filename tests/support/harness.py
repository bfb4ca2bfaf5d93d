"""Runs shell lines as a user would type them, here or on the test cluster."""

import contextlib
import inspect
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ROOT / "tests" / "support" / "scripts"
BIN = Path(sys.executable).parent
SITES_BIN = ROOT / ".venv-sites" / "bin"  # Open MPI 5, SeaweedFS and rclone
FAST_IMPORTS = ROOT / "tests" / "support" / "fast_imports"
STUB_FOLDER = str(next(ROOT.glob("launch_safe/**/sitecustomize.py")).parent)
# The guards as a rank has them, without the seconds that a launcher takes to start.
GUARDED_PYTHON = f"PYTHONPATH={STUB_FOLDER}:$PYTHONPATH python -u"
SHARED_JOBS = set()  # the module and name of each `shared_job`

# Shell variables that the tests' lines use.
MPIRUN = "mpirun.openmpi --bind-to none " + " ".join(
    f"-x {name}"
    for name in ("PATH", "PYTHONPATH", "OMP_WAIT_POLICY", "DS_ACCELERATOR", "TORCH_EXTENSIONS_DIR")
)
TRAIN = (
    f"{ROOT}/examples/train.py --model tiny --use_cpu true --report_to none --disable_tqdm true "
    "--per_device_train_batch_size 2 --learning_rate 1e-3"
)


def need(condition, reason):
    if not condition:
        pytest.skip(reason)


def until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def by_hand(ranks=4, launcher="accelerate launch", mode="--multi_gpu", nodes=2):
    """`launcher`, wired correctly by hand on the first nodes. Close the quote after the script."""
    return (
        f"srun -N{nodes} -w n[1-{nodes}] bash -c '{launcher} {mode} --num_processes {ranks} "
        f"--num_machines {nodes} --machine_rank $SLURM_PROCID --main_process_ip n1 "
        "--main_process_port 29611 "
    )


def stack(version):
    """The `bin` folder of the environment that has this transformers."""
    folder = ROOT / f".venv-{version}" / "bin"
    need((folder / "launch-safe").exists(), f"the {version} stack is missing: run `make matrix`")
    return folder


def in_matrix(*values, **how):
    """A parameter set that only `make matrix` runs."""
    return pytest.param(*values, marks=pytest.mark.matrix, **how)


def shared_job(function=None, *, params=None):
    """Make a fixture that runs its jobs once, for all the tests of its module that name it.

    The function takes `site` or `local`, and then one of `params` if there are any. Its jobs have
    ended when the tests run: they read what it returns, and the files that the jobs have left.
    """
    if function is None:
        return lambda function: shared_job(function, params=params)

    def run(request, site):
        with site:
            return function(site, request.param) if params else function(site)

    def on_cluster(request, cluster):
        return run(request, ClusterSite(cluster))

    def on_this_machine(request, local_ports, tmp_path_factory):
        return run(request, Site(tmp_path_factory.mktemp(function.__name__)))

    SHARED_JOBS.add((function.__module__, function.__name__))
    fixture = on_this_machine if "local" in inspect.signature(function).parameters else on_cluster
    return pytest.fixture(fixture, scope="module", params=params, name=function.__name__)


@dataclass
class Result:
    code: int
    text: str  # stdout and stderr together
    site: "Site" = field(default=None, repr=False)

    def lines(self, part):
        return [line for line in self.text.splitlines() if part in line]

    def json(self):
        (line,) = (line for line in self.text.splitlines() if line.startswith("{"))
        return json.loads(line)


class Running:
    def __init__(self, process, log, site):
        self.process, self._log, self._site = process, log, site

    @property
    def text(self):
        return self._log.read_text(errors="replace")

    def wait(self, code=0, timeout=200):
        """`code`: the exit code to insist on, `"fails"` for any but 0, or None."""
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            pytest.fail(f"still running after {timeout} s:\n{self.text}")
        result = Result(self.process.returncode, self.text, self._site)
        print(result.text)
        assert code is None or (result.code != 0 if code == "fails" else result.code == code)
        return result


class Site:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._logs = Path(tempfile.mkdtemp(prefix="ls-logs-"))
        self._started = []
        kept = ("HOME", "LANG", "LC_", "LD_LIBRARY_PATH", "OPENBLAS_", "TMPDIR", "USER")
        self.env = {k: v for k, v in os.environ.items() if k.startswith(kept)} | {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PYTHONPATH": str(FAST_IMPORTS),
            # Idle threads would spin, on cores that the other ranks need.
            "OMP_WAIT_POLICY": "passive",
            "OPENBLAS_THREAD_TIMEOUT": "4",
            "HF_HOME": str(self.folder / "hf"),
            "XDG_STATE_HOME": str(self.folder / "state"),
            "DS_ACCELERATOR": "cpu",
            "TORCH_EXTENSIONS_DIR": f"{sys.prefix}/torch-extensions",
            "S": str(SCRIPTS),
            "MPIRUN": MPIRUN,
            "TRAIN": TRAIN,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        subprocess.run(["rm", "-rf", self._logs], check=True)

    def use(self, bin_folder):
        self.env["PATH"] = f"{bin_folder}:{os.environ['PATH']}"
        # The old libraries predate torch's strict loading, and cannot resume under it.
        self.env["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"

    def use_plain_python(self):
        """Run without `fast_imports`: with no PYTHONPATH, and Python's own garbage collection."""
        del self.env["PYTHONPATH"]

    def _command(self, line, host):
        return ["bash", "-c", line], self.env

    def start(self, line, host="login"):
        argv, env = self._command(line, host)
        log = self._logs / str(len(self._started))
        with log.open("a") as output:
            process = subprocess.Popen(
                argv,
                env=env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._started.append(process)
        return Running(process, log, self)

    def run(self, line, code=0, host="login", timeout=200):
        return self.start(line, host).wait(code, timeout)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def records(self, clear=False):
        """What the ranks left with `scripts/common.record`, by rank."""
        paths = list(self.folder.glob("record-*.json"))
        found = [json.loads(path.read_text()) for path in paths]
        for path in paths if clear else ():
            path.unlink()
        return sorted(found, key=lambda r: (int(r["env"].get("RANK", -1)), r["host"]))

    def await_records(self, count):
        return until(lambda: len(found := self.records()) >= count and found)

    def layout(self):
        """`host:local rank/node` of each rank, after checking that they form one job."""
        records = self.records()
        assert [r["env"]["RANK"] for r in records] == [str(n) for n in range(len(records))]
        assert {r["env"]["WORLD_SIZE"] for r in records} == {str(len(records))}
        assert len({(r["env"]["MASTER_ADDR"], r["env"]["MASTER_PORT"]) for r in records}) == 1
        return " ".join(
            f"{r['host']}:{r['env']['LOCAL_RANK']}/{r['env']['GROUP_RANK']}" for r in records
        )

    def alive(self, pids):
        """Those of `pids` that still run. A zombie does not."""
        argv, env = self._command(f"ps -o pid=,stat= -p {','.join(map(str, pids))}", "login")
        rows = subprocess.run(argv, env=env, capture_output=True, text=True).stdout.splitlines()
        return [int(row.split()[0]) for row in rows if "Z" not in row]


class ClusterSite(Site):
    def __init__(self, cluster):
        super().__init__(tempfile.mkdtemp(dir=cluster.shared))
        self.cluster = cluster
        self.env |= {
            "PRIVATE": str(cluster.private / self.folder.name),
            "LAGGING": str(cluster.lagging / self.folder.name),
        }
        self.lagging = cluster.lagging_source / self.folder.name
        self.lagging.mkdir()
        self._undo = []

    def __exit__(self, *_):
        for undo in reversed(self._undo):
            undo()
        self.run("scancel --signal=KILL --full --user=root; scancel --user=root", None)
        until(lambda: not self.run("squeue --noheader").text)
        super().__exit__()

    def _command(self, line, host):
        argv = self.cluster.command(["bash", "-c", line], host, self.folder)
        return argv, self.cluster.environment(self.env)

    def add_mpich(self):
        """Sets `$MPICH`. mpi4py's wheel knows MPICH's library by another name than Debian's."""
        (self.folder / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
        self.env["MPICH"] = f"env LD_LIBRARY_PATH={self.folder} MPI4PY_MPIABI=mpich mpirun.mpich"

    def hydra_path(self):
        """A PATH on which `mpirun` is MPICH's. It looks for its proxy beside itself."""
        folder = self.folder / "hydra"
        folder.mkdir()
        (folder / "mpirun").symlink_to("/usr/bin/mpirun.mpich")
        (folder / "hydra_pmi_proxy").symlink_to("/usr/bin/hydra_pmi_proxy")
        return f"{folder}:{self.env['PATH']}"

    def submit(self, line):
        """Runs a line that ends in `sbatch --parsable`, and returns the job's id."""
        return self.run(line).text.split()[-1]

    def jobs(self):
        """The state and the number of requeues of each job that Slurm remembers, by id."""
        argv, env = self._command("squeue -h -r -t all -O JobID,State,RestartCnt", "login")
        rows = map(str.split, subprocess.check_output(argv, env=env, text=True).splitlines())
        return {job: (state, int(requeues)) for job, state, requeues in rows}

    def drain(self):
        """Waits until no job is left."""
        self.run("while squeue --noheader | grep -q .; do sleep 0.2; done")

    def private(self, host):
        """`$PRIVATE` as `host` sees it."""
        return self.cluster.private_of(host) / self.folder.name

    def change(self, host, line, undo):
        """Alter a host for this test alone."""
        self.run(line, host=host)
        self._undo.append(lambda: self.run(undo, host=host))

    def lose(self, node, noticed=True, killed=True):
        """Cut a node off for this test. `noticed`: Slurm knows at once, and not in 5 minutes."""
        self._undo.append(lambda: self.cluster.revive(node))
        self.cluster.kill(node) if killed else self.cluster.cut_off(node)
        if noticed:
            self.run(f"scontrol update NodeName={node} State=DOWN Reason=lost")

    def resolve(self, host, name, address):
        """Make `name` resolve to `address` on `host`, or with None to nothing."""
        path = self.cluster.host_files(host) / "hosts"
        before = path.read_text()
        kept = [line for line in before.splitlines() if line.split()[1] != name]
        path.write_text("\n".join(kept + ([f"{address} {name}"] if address else [])) + "\n")
        self._undo.append(lambda: path.write_text(before))

    def share_between(self, *hosts):
        """Make `$PRIVATE` one folder on these hosts."""
        source = self.folder / "partly-shared"
        source.mkdir()
        for host in hosts:
            mount = f"mkdir -p $PRIVATE && mount --bind {source} $PRIVATE"
            self.change(host, mount, "umount --lazy $PRIVATE")
