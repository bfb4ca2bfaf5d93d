"""Stands in for a launcher, behind --prefix: `stand_in.py launch-safe SECONDS [arguments]`.

A job's first run waits for a signal, takes SECONDS to save, and asks for a requeue. Later runs end
at once. With no wrapper to ask, it requeues the job itself.
"""

import os
import signal
import sys
import time
from pathlib import Path

from common import record

from launch_safe import cluster
from launch_safe.protocol.exit_codes import REQUEUE_STOPPED, REQUEUE_TERMINATED

scheduler = cluster.scheduler(os.environ)
job = scheduler.job()
stop = Path(f"stop-{job.id}-{job.requeues}")  # One launcher's signal stops them all.
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, lambda got, _: stop.exists() or stop.write_text(str(got)))
print(f"run {job.requeues} began", flush=True)
record(life={"job": job.id, "cluster": job.cluster, "requeues": job.requeues, "batch": job.batch})
if job.requeues:
    sys.exit()
while not (stop.exists() and stop.read_text()):
    time.sleep(0.05)
time.sleep(float(sys.argv[2]))
Path(f"saved-{job.id}-{os.uname().nodename}").touch()
terminated = int(stop.read_text()) == signal.SIGTERM
time.sleep(0.5)  # Launchers leave together.
if scheduler.has_supervisor():
    os._exit(REQUEUE_TERMINATED if terminated else REQUEUE_STOPPED)
scheduler.requeue(terminated)
print("last words", flush=True)
os._exit(75)
