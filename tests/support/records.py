"""Makes event files from short descriptions."""

import json
import math
import random

from launch_safe.protocol import events
from launch_safe.runs import state_folder
from launch_safe.runs.state_folder import Entry

BEGAN = 1_800_000_000


def plan(program="train.py", hosts=("n1", "n2"), gpus=16, **more):
    about = ("7-run", "7", 0, program, 16, list(hosts), [], "", "", "", "", "")
    return events.Plan(*about, gpus=gpus, **more)


def train(step, call=1, steps=1000):
    return events.Train(call, step, steps, "/out", None, bool(step))


def commit(step, seconds, call=1, pause=None):
    return events.Commit(f"/out/checkpoint-{step}", step, call, seconds, pause)


def failure(step, reason="rank 3 (n2) failed with exit code 1", kind="ValueError", place="t.py:9"):
    return events.RankFailure(reason, 1, 3, "n2", step, kind, place)


def entries(*attempts):
    """Each attempt is a list of events, each with its seconds since the run began."""
    return [Entry(BEGAN + t, n, event) for n, own in enumerate(attempts) for t, event in own]


def write(folder, found):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / state_folder.FILE
    path.write_text("".join(json.dumps(entry.to_json()) + "\n" for entry in found))
    return path


def long_run(count, minutes=240, save_every=30, pause=20, fails=0.3, call=1):
    """So many attempts at a step a second, of which some fail. The last one finishes."""
    draw, now, saved, attempts, has_failed = random.Random(count), 0, 0, [], False
    for number in range(count):
        own = [] if has_failed else [(now, plan())]
        cause = "restart" if has_failed else "requeue" if number else "start"
        own += [(now, events.Attempt(cause)), (now := now + 180, train(step := saved, call, 0))]
        has_failed = number < count - 1 and draw.random() < fails
        for minute in range(1, (draw.randint(2, minutes) if has_failed else minutes) + 1):
            now, step = now + 60, step + 60
            loss = 1.5 + 9 / math.sqrt(1 + step / 900) + draw.gauss(0, 0.04)
            own.append((now, events.Progress(call, step, round(loss, 4))))
            if minute % save_every == 0 and minute < minutes:
                own.append((now := now + pause, commit(saved := step, pause, call)))
        if has_failed:
            own += [(now, failure(step)), (now := now + 5, events.End(1, step))]
        elif number < count - 1:
            own.append((now, events.Stop("the deadline", step, call)))
            own.append((now := now + pause, commit(saved := step, pause, call)))
            own.append((now := now + 10, events.End(75, step)))
            now += draw.randint(60, 9000)
        else:
            own += [(now, events.Trained(call, step)), (now + 30, events.End(0, step))]
        attempts.append(own)
    return entries(*attempts)
