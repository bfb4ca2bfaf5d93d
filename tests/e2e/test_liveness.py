"""A job survives stray clients and suspended launchers, and ends when its store is gone."""

import contextlib

import psutil
from harness import until


def listening(launcher):
    """The ports of a launcher and its helper processes. Those of the ranks' gloo are torch's."""
    ports = set()
    for process in [launcher, *launcher.children()]:
        with contextlib.suppress(psutil.Error):
            if "RANK" not in process.environ():
                ports |= {c.laddr.port for c in process.net_connections() if c.status == "LISTEN"}
    return ports


def test_job_survives_stray_clients_and_suspended_launchers(local, send_strays):
    steps = local.write("steps", "")
    line = (
        "exec launch-safe --num_machines 2 --num_processes 2 --main_process_ip 127.0.0.1 "
        "--max_restarts 1 --machine_rank {} $S/steps.py"
    )
    jobs = [local.start(line.format(0))]
    lead = psutil.Process(jobs[0].process.pid)
    for number in until(lambda: len(found := listening(lead)) == 2 and found):
        send_strays(number)  # During the rendezvous.
    jobs.append(local.start(line.format(1)))
    launchers = [lead, psutil.Process(jobs[1].process.pid)]
    local.await_records(2)
    ports = listening(launchers[0]) | listening(launchers[1])
    assert len(ports) == 4  # two stores, and each launcher's liveness port
    for number in ports:
        send_strays(number)
    try:
        for launcher in launchers:
            launcher.suspend()
        # More steps than the longest lease has, and more output than a pipe holds.
        goal = steps.stat().st_size + 1100
        until(lambda: steps.stat().st_size > goal, timeout=60)
    finally:
        for launcher in launchers:
            launcher.resume()
    helpers = [child.pid for launcher in launchers for child in launcher.children()]
    local.write("end", "")
    for rank, job in enumerate(jobs):
        result = job.wait()
        assert len(result.lines(str(rank) * 1000)) == steps.stat().st_size
    until(lambda: not local.alive(helpers))


def test_job_ends_when_the_stores_process_is_killed(local):
    job = local.start("exec launch-safe --num_processes 2 $S/sleeper.py")
    local.await_records(2)
    lead = psutil.Process(job.process.pid)
    (server,) = (child for child in lead.children() if child.cmdline() == lead.cmdline())
    server.kill()
    assert job.wait(code=1, timeout=30).lines("the process of the job's store is gone")
