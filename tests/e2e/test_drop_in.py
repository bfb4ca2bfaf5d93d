"""What a rank sees under launch-safe, against what it sees under `accelerate launch`."""

import os
import pty
import select
import subprocess

import pytest
from harness import SCRIPTS, by_hand, in_matrix, until
from rank_view import view

ARGUMENTS = """--lr 1e-3 'a b' '' '$HOME' '${local_rank}' -- --dry-run --num_processes 9 é"""
FSDP_CONFIG = """\
distributed_type: FSDP
num_processes: 2
mixed_precision: bf16
fsdp_config:
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_state_dict_type: FULL_STATE_DICT
"""


def compare(site, line):
    views = []
    for launcher in ("accelerate launch", "launch-safe"):
        site.run("lower_case=1 " + line.replace("LAUNCHER", launcher))
        views.append([view(record) for record in site.records(clear=True)])
    assert views[0]
    for stock, ours in zip(*views):
        differing = stock["env"].items() ^ ours["env"].items()
        assert not differing
    assert views[1] == views[0]


@pytest.mark.parametrize(
    "flags",
    [
        "--cpu --mixed-precision bf16",
        "--multi_gpu --num_processes 2 --gpu_ids 1,0 --main_process_port 29612 --role x "
        "--rdzv_backend static --rdzv_conf timeout=60 --max_restarts 2 --dynamo_backend eager",
        in_matrix(
            "--use_deepspeed --zero_stage 2 --num_processes 2 --gradient_accumulation_steps 4"
        ),
        in_matrix("--config_file fsdp.yaml --fsdp_offload_params true"),
    ],
    ids=["plain", "multi-gpu", "deepspeed", "fsdp"],
)
def test_same_environment_and_arguments(local, flags):
    local.write("fsdp.yaml", FSDP_CONFIG)
    local.use_plain_python()
    compare(local, f"LAUNCHER {flags} $S/report.py {ARGUMENTS}")


def test_same_with_accelerate_0_25(local, old_stack):
    local.use(old_stack)
    local.write("fsdp.yaml", FSDP_CONFIG)
    compare(
        local,
        f"LAUNCHER --config_file fsdp.yaml --main_process_port 29613 $S/report.py {ARGUMENTS}",
    )


@pytest.mark.matrix
def test_same_with_default_config_and_module(local):
    local.write(
        "hf/accelerate/default_config.yaml", "distributed_type: MULTI_GPU\nnum_processes: 2"
    )
    compare(local, "PYTHONPATH=$S LAUNCHER -m report x")


def test_same_on_two_nodes(site):
    compare(site, by_hand(launcher="LAUNCHER") + "$S/report.py'")


def test_config_with_one_gpu_a_machine(local):
    local.write(
        "c.yaml",
        "distributed_type: MULTI_GPU\nnum_machines: 2\nnum_processes: 2\ngpu_ids: '0'\nmain_process_ip: a",
    )
    assert (
        local.run("launch-safe --config_file c.yaml --dry-run --json x.py").json()["world_size"]
        == 2
    )


def test_no_python_and_old_accelerate_take_dashes(local, old_stack):
    local.use(old_stack)
    line = "launch-safe --num-processes 2 --role=r --no-python sh -c 'python $S/report.py $RANK'"
    assert not local.run(line).lines("warning")
    assert [(r["argv"][1], r["env"]["ROLE_NAME"]) for r in local.records()] == [
        ("0", "r"),
        ("1", "r"),
    ]


@pytest.mark.parametrize(
    "flags", ["", "--cpu", in_matrix("--no-guard all"), in_matrix("--cpu --via accelerate")]
)
def test_count_gives_one_job_on_cpu(local, flags):
    local.write(
        "job.py",
        "from accelerate import Accelerator\nstate = Accelerator().state\n"
        "open(f'{state.process_index} of {state.num_processes}', 'w')\n"
        "state.wait_for_everyone()\nstate.destroy_process_group()",
    )
    local.run(f"launch-safe --num_processes 2 {flags} job.py")
    assert sorted(path.name for path in local.folder.glob("* of *")) == ["0 of 2", "1 of 2"]


def test_one_process_job_gets_no_rank_variables(local):
    local.run("launch-safe $S/report.py")
    (record,) = local.records()
    assert not [
        name for name in record["env"] if "RANK" in name or "MASTER" in name or "ELASTIC" in name
    ]


def test_dry_run_starts_nothing(local):
    line = (
        "LAUNCH_SAFE_DRY_RUN=1 LAUNCH_SAFE_NO_GUARD=cpu_ranks launch-safe --json --num_machines 2"
    )
    plan = local.run(
        f"{line} --machine_rank 1 --main_process_ip a --num_processes 4 $S/report.py"
    ).json()
    assert [(r["node"], r["local_rank"]) for r in plan["ranks"]] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert "cpu_ranks" not in plan["guards"]
    assert not local.records()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--no-guard nope", "--no-guard is 'nope': use one of"),
        ("--num_proceses 2", "unrecognized arguments"),
        ("--config_file bad.yaml", "bad.yaml is not valid YAML"),
        ("--config_file empty.yaml", "empty.yaml holds no `name: value` settings"),
        ("--cpu --multi_gpu", "You can only use one of"),
        ("missing.py", "there is no script missing.py"),
    ],
)
def test_bad_input_gets_one_clear_error(local, flags, message):
    local.write("bad.yaml", "a: [")
    local.write("empty.yaml", "")
    result = local.run(f"launch-safe {flags} $S/report.py", code=2)
    assert message in result.text
    assert "Traceback" not in result.text


def test_tee_and_log_dir(local):
    local.write("say.py", "import os; print('hello', os.environ['RANK'])")
    result = local.run("launch-safe --multi_gpu --num_processes 2 --tee 3 --log_dir logs say.py")
    assert sorted(result.lines("hello")) == ["[default0]:hello 0", "[default1]:hello 1"]
    (log,) = local.folder.glob("logs/*/attempt_0/1/stdout.log")
    assert log.read_text() == "hello 1\n"


@pytest.mark.matrix
def test_redirects(local):
    local.write("t.py", "import os\nprint('rank', os.environ['RANK'], 'speaks')")
    result = local.run("launch-safe --num_processes 2 --log_dir logs --redirects 1:1 t.py")
    assert result.lines("speaks") == ["rank 0 speaks"]
    (log,) = local.folder.glob("logs/**/stdout.log")
    assert log.read_text() == "rank 1 speaks\n"


def test_stdin_reaches_a_one_rank_run(local):
    local.write("echo.py", "print('got', input())")
    assert local.run("echo text | launch-safe echo.py").lines("got text")


def test_pdb_and_ctrl_c_on_a_terminal(local):
    local.write(
        "debug.py",
        "import pdb, time\nx = 6 * 7\npdb.Pdb(nosigint=True).set_trace()\nprint('on' + 'ward')\ntime.sleep(99)",
    )
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "launch-safe", "debug.py"]
    process = subprocess.Popen(
        command, env=local.env, cwd=local.folder, stdin=theirs, stdout=theirs, stderr=theirs
    )
    screen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return text in screen

    for expected, typed in ((b"(Pdb)", b"p x + 1000\n"), (b"1042", b"c\n"), (b"onward", b"\x03")):
        until(lambda text=expected: shows(text))
        os.write(ours, typed)
    assert process.wait(30) == 130
    until(lambda: shows(b"KeyboardInterrupt"))
    assert screen.count(b"KeyboardInterrupt") == 1


def test_hidden_sitecustomize_still_runs(local):
    local.write("site/sitecustomize.py", "MARK = 'theirs'")
    local.write(
        "job.py", "import sitecustomize, sys; print(sitecustomize.MARK, 'torch' in sys.modules)"
    )
    assert local.run("PYTHONPATH=site launch-safe job.py").lines("theirs False")


def test_rank_without_the_stub_is_reported_once(local):
    result = local.run("launch-safe --num_processes 2 --no_python python -I -c pass")
    assert len(result.lines("runs without guards")) == 1


def test_changed_upstream_turns_the_guard_off_and_keeps_the_job(local):
    local.write("transformers/__init__.py", "")
    local.write("transformers/trainer.py", "")
    local.write("transformers/training_args.py", "")
    local.write("job.py", "import transformers.trainer")
    assert local.run("launch-safe job.py").lines(
        "save_on_each_node is off, since transformers.trainer"
    )


def test_unknown_accelerate_falls_back_to_stock(local):
    local.write(
        "changed.py",
        "import accelerate.commands.launch as launch\ndel launch.tpu_pod_launcher\n"
        "from launch_safe.cli import main\nmain()",
    )
    result = local.run(f"python changed.py --multi_gpu --num_processes 2 {SCRIPTS}/report.py")
    assert result.lines("--via accelerate")
    assert len(local.records()) == 2
