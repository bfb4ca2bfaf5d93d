"""Hand-written Accelerate loops, unedited, through stops, crashes and restarts."""

import re

import pytest
from harness import in_matrix, shared_job, stack, until
from loops import OWN, USUAL, add_own, attempts, held, starts, weights

ONE, TWO = "launch-safe --num_processes 1", "launch-safe --num_processes 2"
FROM = "--resume-args '--from {checkpoint}'"
matrix = pytest.mark.matrix


@shared_job(params=[None, in_matrix("4.36")])
def requeued(site, version):
    """The main process saves alone. A signal comes before the first save, then a crash and a kill."""
    if version:
        site.use(stack(version))
    script = f"{USUAL} --max_train_steps 16 --habit alone --habit extra-file"
    faults = "--at 2:USR1 --at 7:crash --at 12:kill-in-save"
    unbroken = site.start(f"{TWO} {script} --output_dir unbroken")
    flags = "--max_restarts 2 --state-dir state/launch-safe"
    site.run(f"launch-safe sbatch -N2 -o log -- {flags} {script} --output_dir out {faults}")
    site.drain()
    unbroken.wait()
    print(log := (site.folder / "log").read_text())
    return site, log, attempts(site)


def test_it_ends_on_the_weights_of_an_unbroken_run(requeued):
    site, _, _ = requeued
    assert weights(site) == weights(site, "unbroken")


def test_each_attempt_goes_on_from_the_last_commit(requeued):
    assert starts(requeued[0]) == [0, 4, 4, 8]


def test_the_scripts_limit_holds_in_the_end(requeued):
    assert held(requeued[0]) == ["checkpoint-16"]


def test_the_ranks_that_knew_nothing_of_the_stop_are_no_failure(requeued):
    before_the_requeue = requeued[1].partition("resumes as attempt 1")[0]
    assert "stopped by SIGUSR1" in before_the_requeue
    assert "Traceback" not in before_the_requeue and "warning" not in before_the_requeue


def test_the_report_has_its_steps(requeued):
    steps = [(a["first_step"], a["last_step"], a["steps_redone"]) for a in requeued[2]]
    assert steps == [(0, 4, 0), (4, 7, 0), (4, 12, 3), (8, 16, 4)]


def test_each_resume_is_verified(requeued):
    assert [a["verified"] for a in requeued[2][1:]] == [["the weights", "the optimizer"]] * 3


def test_a_restart_that_has_loaded_nothing_ends_the_job(local):
    add_own(local)
    result = local.run(f"{ONE} --max_restarts 3 {OWN} --output_dir out --at 6:crash", 1)
    assert len(result.lines("no way is known to resume this script")) == 1
    assert result.lines("would start again at step 0 over") and result.lines(FROM)
    assert (starts(local), held(local)) == ([0, 0], ["checkpoint-4"])


@matrix
def test_without_the_guard_it_starts_again_in_silence(local):
    add_own(local)
    result = local.run(
        f"{ONE} --no-guard loop --max_restarts 1 {OWN} --output_dir out --at 6:crash"
    )
    assert starts(local) == [0, 0] and not result.lines("warning")


@matrix
def test_without_the_guard_a_kill_in_a_save_leaves_no_checkpoint(local):
    local.run(f"{ONE} --no-guard loop {USUAL} --output_dir out --at 8:kill-in-save", "fails")
    assert not list(local.folder.glob("out/checkpoint-*"))


@matrix
@pytest.mark.parametrize("when", ["kill-in-save", "kill-before-save"])
def test_the_last_checkpoint_outlives_its_deletion(local, when):
    local.run(f"{ONE} {USUAL} --output_dir out --at 8:{when}", "fails")
    assert ("checkpoint-4" in held(local)) == (when == "kill-in-save")
    local.run(f"{ONE} --resume {USUAL} --output_dir out")
    assert (starts(local), held(local)) == ([0, 4], ["checkpoint-12"])


@matrix
@pytest.mark.parametrize("fault", ["kill", "exit"])
def test_it_outlives_a_save_under_its_own_name(local, fault):
    line = f"{ONE} --resume --resume-args {{checkpoint}} $S/one_folder.py {fault}"
    local.run(line, "fails")
    assert local.run(line).lines("verified against last: the weights, the optimizer")


@matrix
def test_it_outlives_a_deletion_by_every_rank(local):
    script = f"{USUAL} --output_dir out --habit all-delete --at 8:kill-in-save"
    local.run(f"{TWO} --max_restarts 1 {script}")
    assert (starts(local), held(local)) == ([0, 4], ["checkpoint-12"])


@matrix
def test_a_loop_whose_steps_are_unseen_is_resumed_and_warned(local):
    result = local.run(
        f"{ONE} --max_restarts 1 {USUAL} --output_dir out --habit unseen --at 6:crash"
    )
    assert result.lines("the script's steps are not seen") and starts(local) == [0, 4]


@matrix
def test_a_script_that_tidies_up_finds_its_folder_empty(local):
    local.run(f"{ONE} {USUAL} --output_dir out --habit tidies")
    assert not (local.folder / "out").exists()


@matrix
@pytest.mark.parametrize("how", ["", "--preload", "--via accelerate"])
def test_resume_args_take_a_path_with_any_characters(local, how):
    add_own(local)
    script = f"""{OWN} --output_dir "a b'{{checkpoint}}/out" --at 6:crash"""
    result = local.run(f"{TWO} {how} --max_restarts 1 --resume-args --from={{checkpoint}} {script}")
    assert not result.lines("--preload is off")
    assert starts(local) == [0, 4]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sbatch --dry-run -- --resume-args '--from {ckpt}'", "write {checkpoint} for the path"),
        ("sbatch --dry-run -- --resume-args '--from \"x'", "No closing quotation"),
        in_matrix("--resume-args --from {checkpoint}", "Quote the words"),
        in_matrix("--resume-args '--load {checkpoint}'", "has --load, which is not in"),
    ],
)
def test_a_mistake_in_resume_args_is_told_at_the_start(local, line, message):
    assert local.run(f"launch-safe {line} {USUAL} --output_dir out", None).lines(message)


@matrix
def test_words_that_the_script_ignores_end_the_job(local):
    script = f"{USUAL} --output_dir out --at 6:crash --habit ignores-option"
    assert local.run(f"{TWO} --max_restarts 2 {script}", 1).lines(
        "make this script call load_state"
    )
    assert starts(local) == [0, 0]


@matrix
@pytest.mark.parametrize(("habit", "first_steps"), [("reads-files", [0, 4]), ("asks", [0, 0])])
def test_a_script_that_may_have_resumed_unseen_is_warned(local, habit, first_steps):
    add_own(local, asks=habit == "asks")
    result = local.run(
        f"{ONE} --max_restarts 1 {OWN} --output_dir out --at 6:crash --habit {habit}"
    )
    assert len(result.lines("Unless it has resumed in its own way")) == 1
    assert starts(local) == first_steps


@matrix
def test_resume_that_knows_no_way_writes_over_nothing(local):
    add_own(local)
    local.run(f"{ONE} --resume {OWN} --output_dir out --at 6:crash", 1)
    assert local.run(f"{ONE} --resume {OWN} --output_dir out", 1).lines(FROM)
    local.run(f"{ONE} --resume {FROM} {OWN} --output_dir out")
    assert starts(local) == [0, 0, 4]


@matrix
def test_resume_takes_a_checkpoint_of_accelerate_launch_and_skips_a_torn_one(local):
    local.run(f"accelerate launch {USUAL} --output_dir out --keep 3 --max_train_steps 8")
    (local.folder / "out/checkpoint-8/optimizer.bin").write_bytes(b"PK\x03\x04")
    assert local.run(f"{ONE} --resume {USUAL} --output_dir out").lines("skipping")
    assert starts(local) == [0, 4]


@matrix
@pytest.mark.parametrize(("guard", "code"), [("", 1), ("--no-guard verify", 0)])
def test_a_load_that_loses_the_weights_is_refused(local, guard, code):
    script = f"{USUAL} --output_dir out --at 6:crash --habit loses-weights"
    result = local.run(f"{ONE} {guard} --max_restarts 1 {script}", code)
    assert bool(result.lines("has not brought back the values of 4 trainable weights")) == bool(
        code
    )


@matrix
@pytest.mark.parametrize("habit", ["all", "alone"])
def test_it_stops_at_the_last_save_that_fits(local, habit):
    script = f"{USUAL} --output_dir out --max_train_steps 1000 --sleep 0.5 --habit {habit}"
    result = local.run(f"{TWO} --stop-after 45s {script}", 75)
    (attempt,) = attempts(local)
    assert held(local) == [f"checkpoint-{attempt['last_step']}"]
    assert 30 < attempt["starting"] + attempt["training"] + attempt["saving"] < 45
    assert not result.lines("warning") and not result.lines("Traceback")


@matrix
def test_a_signal_before_the_last_save_lets_the_script_finish(local):
    """Its total is unknown, so only the lack of a further step tells."""
    source = local.run(f"cat {USUAL}").text.replace("max_train_steps", "steps")
    local.write("steps.py", source)
    local.run(f"{TWO} steps.py --output_dir out --at 10:USR1 --habit alone")
    assert weights(local) and attempts(local)[0]["ending"] == "finished"


@matrix
@pytest.mark.parametrize(("every", "at", "saved"), [(4, 6, 8), (40, 42, 40)])
def test_sigterm_waits_only_for_a_save_that_is_near(local, every, at, saved):
    script = f"{USUAL} --output_dir out --max_train_steps 1000 --sleep 0.5 --every {every}"
    local.run(f"{TWO} {script} --at {at}:TERM", 143)
    assert [name for name in held(local) if name[0] != "_"] == [f"checkpoint-{saved}"]
    assert attempts(local)[0]["last_step"] <= at + 2


@matrix
def test_a_script_with_no_known_way_to_resume_is_not_stopped(local):
    add_own(local)
    result = local.run(f"{ONE} --stop-after 1s {OWN} --output_dir out --at 2:USR1")
    assert len(result.lines("no way is known to resume this script")) == 1
    assert held(local) == ["checkpoint-12"]


@matrix
@pytest.mark.parametrize("launcher", [TWO, "launch-safe torchrun --nproc_per_node 2"])
def test_it_is_seen_and_stopped_from_outside(local, launcher):
    script = f"{USUAL} --output_dir out --max_train_steps 1000 --sleep 0.3 --habit alone"
    job = local.start(f"{launcher} {script}")
    until(
        lambda: re.search(r"step \d+ of 1000 .* loss ", local.run("launch-safe status", None).text)
    )
    assert local.run("launch-safe save", 1).lines("saves only when its own code does")
    path = local.run("launch-safe stop 2>/dev/null").text.strip()
    job.wait(143)
    assert [str(local.folder / "out" / name) for name in held(local)] == [path]


@matrix
def test_a_hang_of_one_rank_is_restarted(local):
    flags = "--hang-timeout 5 --max_restarts 1"
    result = local.run(f"{ONE} {flags} {USUAL} --output_dir out --at 6:hang")
    assert result.lines("after step 6: rank 0") and starts(local) == [0, 4]


@matrix
def test_a_requeue_needs_no_record_and_no_shared_disk(site):
    script = f"{USUAL} --output_dir $PRIVATE/out --at 2:USR1 --habit alone"
    site.run(f"launch-safe sbatch -N2 -w n1,n2 -o log -- --state-dir /dev/null/state {script}")
    site.drain()
    assert starts(site) == [0, 4] and weights(site)


@matrix
@pytest.mark.xdist_group("deepspeed")
@pytest.mark.parametrize("stage", [2, 3])
def test_zero_is_followed_too(site, stage):
    flags = f"--use_deepspeed --zero_stage {stage} --max_restarts 1"
    result = site.run(
        f"srun -N2 launch-safe {flags} {USUAL} --output_dir out --at 6:crash --at 7:USR1", 75
    )
    assert result.lines("verified against checkpoint-4: the weights, the optimizer")
    assert (starts(site), held(site)) == ([0, 4], ["checkpoint-8"])
