"""The example script, trained for real."""

import re

import pytest
from harness import BIN, by_hand, shared_job

STEPS = "--max_steps 4 --save_steps 2"
DEEPSPEED = "--use_deepspeed --zero_stage 1 --mixed_precision bf16"
HOSTFILE = (
    f"{DEEPSPEED} --deepspeed_hostfile hostfile --deepspeed_multinode_launcher openmpi "
    "--num_processes 4 --num_machines 2"
)


def weights(result, ranks=4):
    (found,) = re.findall(rf"on {ranks} ranks with weights (\w+)", result.text)
    return found


@pytest.mark.matrix
def test_ddp_ends_on_the_weights_of_a_hand_wired_launch(site):
    expected = weights(site.run(by_hand() + f"$TRAIN {STEPS} --output_dir stock'"))
    for name, starter in (("srun", "srun -N2"), ("mpi", "$MPIRUN -H n1,n2")):
        line = f"{starter} launch-safe --num_processes 4 $TRAIN {STEPS} --output_dir {name}"
        assert weights(site.run(line)) == expected


@shared_job
def deepspeed(site):
    """The command of huggingface/transformers issue 27925, and a launch that is wired by hand."""
    site.write("hostfile", "n1 slots=2\nn2 slots=2\n")
    train = f"$S/without_deepspeed_ops.py $TRAIN {STEPS} --bf16 true --output_dir"
    stock = by_hand(mode=f"{DEEPSPEED} --deepspeed_multinode_launcher standard")
    wired = "--machine_rank $SLURM_PROCID --main_process_ip n1"
    lines = {
        "stock": f"{stock} {train} stock'",
        "srun": f"srun -N2 bash -c 'launch-safe {HOSTFILE} {wired} {train} srun'",
        "mpi": f"launch-safe {HOSTFILE} {train} mpi --save_on_each_node true",
    }
    return {name: site.run(line) for name, line in lines.items()}


@pytest.mark.parametrize("starter", ["srun", "mpi"])
def test_deepspeed_ends_on_the_weights_of_a_hand_wired_launch(deepspeed, starter):
    assert weights(deepspeed[starter]) == weights(deepspeed["stock"])


@pytest.mark.parametrize("starter", ["srun", "mpi"])
def test_deepspeeds_checkpoint_has_each_ranks_shard(deepspeed, starter):
    step = deepspeed[starter].site.folder / starter / "checkpoint-4/global_step4"
    assert len(list(step.glob("*optim_states.pt"))) == 4


def test_deepspeed_is_started_by_open_mpi_without_a_variable_file(deepspeed):
    assert deepspeed["mpi"].lines("nodes from Open MPI")
    assert not (deepspeed["mpi"].site.folder / ".deepspeed_env").exists()


@pytest.mark.matrix
def test_the_reported_deepspeed_command_fails_under_stock(site):
    site.write("hostfile", "n1 slots=2\nn2 slots=2\n")
    wired = "--machine_rank $SLURM_PROCID --main_process_ip n1"
    line = f"srun -N2 bash -c '{BIN}/accelerate launch {HOSTFILE} {wired} $S/report.py'"
    assert "does not support limiting num nodes/gpus" in site.run(line, "fails").text
    assert (site.folder / ".deepspeed_env").exists()


RACE = "$TRAIN --max_steps 40 --save_steps 1 --save_on_each_node true --output_dir"
WHOLE = {"config.json", "model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json"}


@pytest.mark.matrix
def test_the_reported_race_of_transformers_4_36(site, old_stack):
    site.use(old_stack)
    site.run(f"srun -N2 launch-safe --num_processes 4 {RACE} out")
    for step in range(1, 41):
        files = {path.name for path in (site.folder / f"out/checkpoint-{step}").iterdir()}
        assert files >= WHOLE | {f"rng_state_{rank}.pth" for rank in range(4)}
    assert not list(site.folder.glob("out/tmp-*"))


@pytest.mark.matrix
@pytest.mark.parametrize("launcher", ["accelerate launch", "launch-safe --no-guard all"])
def test_that_race_breaks_the_job_without_guards(site, old_stack, launcher):
    site.use(old_stack)
    line = by_hand(2, launcher) + f"{RACE} out --max_steps 2000'"
    assert "FileNotFoundError" in site.run(line, "fails").text


@pytest.mark.matrix
def test_one_folder_per_host_stays_a_choice(site):
    line = f"launch-safe $TRAIN {STEPS} --save_on_each_node true --output_dir out-$(hostname)"
    site.run(f"srun -N2 bash -c '{line}'")
    assert (site.folder / "out-n2/checkpoint-4/optimizer.pt").exists()
