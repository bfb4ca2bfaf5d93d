"""`launch-safe srun`, `mpirun` and `sbatch`, and the Slurm job around them."""

import shlex
import sys

from harness import SCRIPTS, until

from launch_safe.util.shell import shell_join

STAND_IN = f"--prefix 'python {SCRIPTS}/stand_in.py'"
REPORT = f"--prefix 'python {SCRIPTS}/report.py'"
AWKWARD = [
    *("a b", "it's", '"q"', "$HOME", "`id`", "$(id)", "%j", "--", "", ":", "*", "\\", "é 日本"),
    *("x\n#SBATCH --nodes=99", "a\r\nb", "\udcff", "--mca", "-x", "--dry-run", '"$@"', "!!"),
]


def test_arguments_arrive_as_typed(site):
    site.write("setup", "export FROM_SETUP=yes\r\n")
    site.env |= {"HF_TOKEN": "hf_secret", "HYDRA_PATH": site.hydra_path()}
    for start, hosts in (
        ("launch-safe sbatch -N2 --export=NONE --comment 'a # b' -J \"it's\"", "n1 n2"),
        ("launch-safe sbatch -w n1 -c2 : -w n[2-3] -N2", "n1 n2 n3"),
        ("srun-safe -w n[2-3]", "n2 n3"),
        ("launch-safe mpirun -H n1:4,n3:4", "n1 n3"),
        ("PATH=$HYDRA_PATH launch-safe mpirun -hosts n1:4,n2:4", "n1 n2"),
    ):
        prefix = f"--prefix '{sys.executable} {SCRIPTS}/report.py'"
        site.run(f"{start} --setup setup {prefix} -- t.py {shell_join(AWKWARD)}")
        site.drain()
        records = site.records(clear=True)
        assert [record["host"] for record in records] == hosts.split()
        for record in records:
            assert record["argv"][1:] == ["launch-safe", "t.py", *AWKWARD]
            assert record["env"]["FROM_SETUP"] == "yes"
            assert ("HF_TOKEN" in record["env"]) == ("NONE" not in start)


def test_sbatch_passes_on_slurms_output_and_exit_code(site):
    refused = site.run(f"launch-safe sbatch -p absent {REPORT} -- t.py", 1)
    assert "invalid partition" in refused.text
    waited = site.run(
        """launch-safe sbatch --wait --parsable --prefix "sh -c 'exit 9'" -- t.py""", 9
    )
    assert waited.text.strip().isdecimal()


def test_the_end_follows_slurm(site):
    job = site.submit("sbatch --parsable -p high -t 10 --wrap 'sleep 60'")
    until(lambda: site.jobs()[job][0] == "RUNNING")
    code = "import os, time; from launch_safe.cluster.slurm.job import end_time as e; print(round(((e(os.environ) or time.time()) - time.time()) / 60))"
    left = f"SLURM_JOB_ID={job} TZ=Asia/Tokyo python -c '{code}'"
    assert site.run(left).text == "10\n"
    assert site.run(f"scontrol update job {job} TimeLimit=20; {left}").text == "20\n"
    overtime = "scontrol update PartitionName=high OverTimeLimit="
    site.change("login", f"{overtime}5", f"{overtime}0")
    assert site.run(left).text == "25\n"
    assert site.run(f"scontrol update job {job} TimeLimit=UNLIMITED; {left}").text == "0\n"


def test_what_becomes_of_a_stopped_job(site):
    """All at once, since each requeue waits for Slurm."""
    site.write("setup", "touch setting-up; sleep 1.5; echo setup gave $?")
    site.env["HYDRA_PATH"] = site.hydra_path()
    graceless = "scontrol create PartitionName=graceless Nodes=n3 PreemptMode=REQUEUE"
    site.change("login", graceless, "scontrol delete PartitionName=graceless || true")

    def ours(name, flags, save=0):
        return site.submit(
            f"launch-safe sbatch --parsable -o {name}.log {flags} {STAND_IN} -- {save}"
        )

    def theirs(name, flags, line, path="$PATH"):
        return site.submit(
            f"PATH={path} sbatch --parsable -o {name}.log {flags} --wrap {shlex.quote(line)}"
        )

    # Longer than the second that Open MPI allows.
    under_mpi = f"exec launch-safe mpirun {STAND_IN} -- 2.5"
    bare = f"srun python {SCRIPTS}/stand_in.py launch-safe 0"
    warns = "-o warned.log -w n2 -t 5 --signal=B:TERM@290"
    site.run(f"launch-safe sbatch --dry-run {warns} {STAND_IN} -- 0 > warned.sbatch")
    early = ours("early", "-w n1 --setup setup")
    until((site.folder / "setting-up").exists)
    site.run(f"scancel --full --signal=USR1 {early}")
    requeued = {
        "early": early,
        "shell": ours("shell", "-w n[1-2]"),
        "preempted": ours("preempted", "-p low -w n3", 1),
        "by-slurm": ours("by-slurm", "-p graceless", 1),
        # The test sends this job's warning. Slurm's own is delayed, since it could hit a start.
        "warned": site.submit("sbatch --parsable --signal=B:TERM@1 warned.sbatch"),
        "hydra": theirs("hydra", "-w n[1-2] --open-mode=append", under_mpi, "$HYDRA_PATH"),
    }
    teed = theirs("teed-%N-%6j", "-w n2", f"{bare} 2>&1 | tee tee.log")
    ended = {
        "cancelled": ours("cancelled", "-w n[1-2]", 2.5),
        "mid-save": ours("mid-save", "-p low -w n3", 3),
        "open-mpi": theirs("open-mpi", "-w n[1-2]", under_mpi),
        "term": ours("term", "-w n1"),
        "forbidden": theirs("forbidden", "-w n3 -p low --no-requeue", bare),
    }
    ousted = ours("ousted", "-p graceless --no-requeue", 1)
    array = ours("array-%a", "-w n2 --no-requeue --array=3-4")
    first = {r["env"].get("SLURM_ARRAY_TASK_ID"): r for r in site.await_records(19)}
    site.run(
        f"scancel --batch --signal=USR1 {requeued['shell']} {requeued['hydra']}; "
        f"scancel --signal=USR1 {teed} {array}_4; scancel {ended['cancelled']} {ended['open-mpi']}; "
        f"scancel --batch --signal=TERM {ended['term']} {requeued['warned']}; "
        "sbatch -p high -w n3 --exclusive --wrap true"
    )
    until((site.folder / f"stop-{ended['mid-save']}-0").exists)
    site.run(f"scancel {ended['mid-save']}")
    until(lambda: "run 1" in (site.folder / "array-4.log").read_text())
    assert site.jobs()[first["3"]["life"]["job"]] == ("RUNNING", 0)
    site.run(f"scancel {array}_3")
    site.drain()

    jobs, logs = site.jobs(), {path.name: path.read_text() for path in site.folder.glob("*.log*")}
    for name, job in requeued.items():
        assert jobs[job] == ("COMPLETED", 1), logs[f"{name}.log"]
        assert logs[f"{name}.log"].index("run 0") < logs[f"{name}.log"].index("run 1")
    assert logs["early.log"].count("setup gave 0") == 2
    assert "Slurm has requeued" in logs["by-slurm.log"]
    assert (jobs[ousted], "run 1" in logs["ousted.log"]) == (("PREEMPTED", 0), True)
    assert jobs[teed] == ("COMPLETED", 1)
    for name in (f"teed-n2-{teed:0>6}.log", "tee.log"):
        assert "run 0" in logs[f"{name}.1"]
        assert "run 1" in logs[name]
    for name, job in ended.items():
        state = "FAILED" if name in ("term", "forbidden") else "CANCELLED"
        assert jobs[job] == (state, 0), logs[f"{name}.log"]
        assert len(list(site.folder.glob(f"saved-{job}-*"))) == logs[f"{name}.log"].count("run 0")
    assert "Submit it again with --resume" in logs["forbidden.log"]
    (link,) = (
        r for r in site.records() if "SLURM_ARRAY_TASK_ID" in r["env"] and r["life"]["requeues"]
    )
    assert link["life"] == first["4"]["life"] | {"requeues": 1}
    assert link["env"]["SLURM_JOB_ID"] != link["life"]["job"]
    assert (link["env"]["SLURM_ARRAY_TASK_ID"], link["env"]["SLURM_ARRAY_TASK_COUNT"]) == ("4", "2")
    assert "run 0" in logs["array-4.log"]
