"""`launch-safe srun`, `mpirun` and `sbatch`."""

import os
import subprocess
import sys

import pytest
from harness import BIN, ROOT
from hypothesis import example, given, settings
from hypothesis import strategies as st
from samples import AWKWARD

from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.submit import args, mpirun, sbatch, srun
from launch_safe.submit.args import WrapperArgs, parse

ONE, KILL = "--ntasks-per-node=1", "--kill-on-bad-exit=1"
JOB = "SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=2"


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        ("-N2", "", f"-N2 {ONE} {KILL}"),
        ("-vn 4 -K0", "", "-v -n4 -K0"),
        ("--ntasks-per-n 2 --kill", "", "--ntasks-per-n=2 --kill"),
        ("--gpus-per-task=1", "SLURM_KILL_BAD_EXIT=0", "--gpus-per-task=1"),
        ("--gpus 4 -J -n", "", f"--gpus=4 -J-n {ONE} {KILL}"),
        ("--plugins-own x --exclusive", "", f"--plugins-own=x --exclusive {ONE} {KILL}"),
        ("", f"{JOB} SLURM_CPUS_PER_TASK=8", f"{ONE} --cpus-per-task=8 {KILL}"),
        ("-c2", f"{JOB} SLURM_CPUS_PER_TASK=8", f"-c2 {ONE} {KILL}"),
        ("", f"{JOB} SLURM_CPUS_PER_TASK=8 SRUN_CPUS_PER_TASK=2", f"{ONE} {KILL}"),
        ("-n8", f"{JOB} SLURM_CPUS_PER_TASK=8", f"-n8 --cpus-per-task=2 {KILL}"),
        (
            "--tres-per-task cpu=2",
            f"{JOB} SLURM_CPUS_PER_TASK=8",
            f"--tres-per-task=cpu=2 {ONE} {KILL}",
        ),
        (
            "--tres-per-task=gres/gpu:2",
            f"{JOB} SLURM_CPUS_PER_TASK=8",
            f"--tres-per-task=gres/gpu:2 --cpus-per-task=8 {KILL}",
        ),
        ("", f"{JOB} SLURM_NTASKS=8", KILL),
        ("", f"{JOB} SLURM_GPUS_PER_TASK=1", KILL),
        ("-w n2", f"{JOB} SLURM_NTASKS=8", f"-wn2 --nodes=1 --ntasks=4 {KILL}"),
        ("-N1 : -n2", "", f"-N1 {ONE} {KILL} : -n2 {KILL}"),
        (
            "-K",
            "SLURM_HET_SIZE=2 SLURM_NTASKS=4 SLURM_NTASKS_HET_GROUP_0=4 SLURM_CPUS_PER_TASK_HET_GROUP_1=3",
            f"-K : -K {ONE} --cpus-per-task=3",
        ),
        ("-n1 -K", "SLURM_EXPORT_ENV=A=secret LAUNCH_SAFE_X=1", "-n1 -K --export=A,LAUNCH_SAFE_X"),
    ],
)
def test_srun_adds_only_what_was_not_said(flags, env, expected):
    assert (
        srun.step_flags(srun.parse_flags("srun", flags.split()), variables(env)) == expected.split()
    )


@pytest.mark.parametrize(
    ("flags", "env", "words", "unbound"),
    [
        ("--gpus-per-task=1", "", "t.py", True),
        ("--tres-per-task=cpu=4,gres/gpu:a100=1", "", "--num_processes 16 t.py", True),
        ("", "SLURM_GPUS_PER_TASK=1 SLURM_TRES_BIND=gres/gpu:per_task:1", "t.py", True),
        ("--gpus-per-task=2", "SLURM_GPUS_PER_TASK=1", "t.py", False),
        ("--gpus-per-task=1g.10gb:1", "", "t.py", False),
        ("--gpus-per-task=1 --gpu-b closest", "", "t.py", False),
        ("--gpus-per-task=1", "SLURM_GPU_BIND=closest", "t.py", False),
        ("--gpus-per-task=1", "", "--num-processes 1 t.py", False),
    ],
)
def test_the_tasks_of_one_job_see_each_others_gpus(flags, env, words, unbound, tmp_path):
    given, env = srun.parse_flags("srun", flags.split()), variables(f"{env} PATH={tmp_path}")
    for version, expected in (("slurm 23.11.10", unbound), ("slurm-wlm 22.05.8", False)):
        (tmp_path / "srun").write_text(f"#!/bin/sh\necho {version}\n")
        (tmp_path / "srun").chmod(0o755)
        assert ("--gpu-bind=none" in srun.step_flags(given, env, words.split())) == expected


@pytest.mark.parametrize(
    ("flags", "env", "added"),
    [
        ("", "HF_TOKEN=s SSH_TTY=1 CUDA_VISIBLE_DEVICES=0", "--map-by ppr:1:node --bind-to none -x HF_TOKEN"),
        ("-np 4 -x A=2", "A=1", "--bind-to none"),
        ("-N 2 -bind-to socket", "", ""),
        ("--map-by socket:PE=4", "", ""),
        ("--mca hwloc_base_binding_policy numa", "SLURM_NTASKS=4", ""),
        ("-n 2", "OMPI_MCA_hwloc_base_binding_policy=numa OMPI_MCA_mca_base_env_list=B A=1", ""),
    ],
)  # fmt: skip
def test_open_mpi_gets_only_what_was_not_said(flags, env, added):
    assert mpirun.open_mpi(flags.split(), variables(env))[0] == f"{flags} {added}".split()


def test_hydra_gets_only_what_was_not_said():
    unbound = {"I_MPI_PIN": "0", "MV2_ENABLE_AFFINITY": "0"}
    assert mpirun.hydra([], {}) == (["-ppn", "1"], unbound)
    said = ["-n", "4", "-bind-to", "numa"]
    assert mpirun.hydra(said, {}) == (said, {})


def test_a_folder_is_open_mpis_own_prefix():
    request = parse("mpirun", ["--prefix", "/usr", "--prefix=env A=1", "--", "t.py", "--prefix"])
    assert request[1:3] == (["--prefix", "/usr"], ["t.py", "--prefix"])
    assert request.prefix == "env A=1"


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("srun -N2 train.py", "put `--` between"),
        ("sbatch -N2 --", "no script follows"),
        ("sbatch -N2 train.py -- --lr 1", "'train.py' is not a flag of sbatch"),
        ("sbatch -- absent.py", "there is no script absent.py"),
        ("mpirun -- python train.py", "leave python out"),
        ("srun -N -- train.py", "-N needs a value"),
        ("srun --setup absent -- train.py", "cannot read --setup absent"),
        ("sbatch --wrap=x -- train.py", "--wrap would replace"),
        ("template absent", "Use one of"),
    ],
)
def test_a_wrong_command_says_its_fix(line, advice, tmp_path):
    argv = [BIN / "launch-safe", *line.split()]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert advice in done.stderr


@pytest.mark.parametrize("program", ["srun", "mpirun", "sbatch"])
def test_a_dry_run_is_light_and_shows_no_token(program):
    argv = [sys.executable, "-X", "importtime", "-m", "launch_safe", program, "--dry-run"]
    env = os.environ | {"HF_TOKEN": "hf_secret", "SLURM_CONF": os.devnull}
    done = subprocess.run([*argv, "--", __file__], env=env, capture_output=True, text=True)
    assert __file__ in done.stdout
    assert "hf_secret" not in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "launch_safe.submit.args" in imported
    assert not imported & {"torch", "accelerate", "jinja2", "psutil", "yaml"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_setup_file_from_windows(encoding, tmp_path):
    (tmp_path / "setup").write_bytes("A=é\r\nB=2".encode(encoding))
    assert args.read_setup(tmp_path / "setup") == "A=é\nB=2\n"


@pytest.mark.parametrize("text", ["A='open", "cat <<END\n", "if true; then", "\0"])
def test_a_setup_file_that_would_swallow_the_launch_is_refused(text, tmp_path):
    (tmp_path / "setup").write_text(text)
    with pytest.raises(LaunchError, match="--setup"):
        args.read_setup(tmp_path / "setup")


@settings(max_examples=60, deadline=None)
@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0")) | st.sampled_from(AWKWARD)
    )
)
@example(AWKWARD)
def test_the_batch_script_keeps_any_arguments(words):  # fmt: skip
    echo = "exec() { printf '%s\\0' \"$@\"; }\n"
    flags = [f"--comment={word}" for word in words]
    script = sbatch.render(WrapperArgs("sbatch", flags, ["t.py", *words], setup=echo), {})
    printed = subprocess.check_output(["bash"], input=os.fsencode(script))
    assert os.fsdecode(printed).split("\0")[4:-1] == words
    assert not [line for line in script.split("\n") if line.startswith("#SBATCH --nodes")]


def test_requeueing_is_on_unless_the_user_says_otherwise():
    def setting(flags, env):
        request = WrapperArgs(
            "sbatch", flags, ["t.py"], setup="exec() { echo $LAUNCH_SAFE_REQUEUE; }"
        )
        script = sbatch.render(request, env)
        printed = subprocess.check_output(["/bin/bash"], input=script, env=env, text=True)
        return printed.strip(), "#SBATCH --requeue" in script

    assert setting([], {}) == ("true", True)
    assert setting([], {"LAUNCH_SAFE_REQUEUE": "false"}) == ("false", True)
    assert setting(["--no-req"], {}) == setting([], {"SBATCH_NO_REQUEUE": "1"}) == ("false", False)


def test_the_batch_script_is_the_golden_one(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/env/bin/launch-safe"])
    flags = ["-N4", "--gpus-per-node", "8", "--export=ALL,TOKEN=secret", "-J", "my run", "--wait"]
    request = WrapperArgs(
        "sbatch", flags, ["train.py", "a b", "x\n#SBATCH"], False, "module load cuda\n", "env A=1"
    )
    assert sbatch.render(request, {}) == (ROOT / "tests/support/data/golden/job.sbatch").read_text()
