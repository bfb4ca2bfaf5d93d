"""LAUNCH_SAFE_DEBUG shows what a hung job waits for, and nothing of the user's."""

import re
import signal

from harness import shared_job, until

PREFIX = "launch-safe: debug"
JOB = "launch-safe --num_processes 2 $S/absent.py"
WAITS = re.compile(rf"(?m)^{PREFIX} .* rank 1 .*: wait: (main_process_first.*)$")


@shared_job
def debug_lines(local):
    """Those of a job in which rank 1 waits for rank 0, until the job is interrupted."""
    local.env |= {"LAUNCH_SAFE_DEBUG": "true", "HF_TOKEN": "secret-variable"}
    job = local.start(f"exec {JOB} never --api-key secret-argument")
    until(lambda: WAITS.search(job.text) or job.process.poll() is not None)
    job.process.send_signal(signal.SIGINT)
    return [line for line in job.wait(130).text.splitlines() if line.startswith(PREFIX)]


def test_it_shows_what_a_rank_waits_for(debug_lines):
    (awaited,) = WAITS.findall("\n".join(debug_lines))
    assert not [line for line in debug_lines if line.endswith(f"done: {awaited}")]


def test_it_shows_no_argument_or_variable_of_the_users(debug_lines):
    assert debug_lines
    assert not [line for line in debug_lines if "secret" in line or "api-key" in line]


def test_a_scripts_own_log_level_does_not_turn_it_on(local):
    result = local.run(JOB)
    assert len(result.lines("the script's own line")) == 2
    assert not result.lines(PREFIX) + result.lines("wait: ")
