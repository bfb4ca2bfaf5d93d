"""Random trainings, with random stops and crashes, end as they do unbroken under stock Accelerate.

RESUME_SEED draws others.
"""

import os
import random

import pytest
from harness import in_matrix, stack
from resumes import VERSIONS, Training, launch

SEED = int(os.environ.get("RESUME_SEED", 0))
STOCK = "accelerate launch --multi_gpu --num_processes 2 --main_process_port 29655"


def draw(rng, is_current, engines):
    kinds = ["list", "rows", "plain", "stream", "stateful"]
    data = rng.choice(kinds + (["table", "shards", "shuffled"] if is_current else []))
    workers, accumulation = rng.choice([0, 0, 1, 2]), rng.choice([1, 2, 3])
    training = {
        "data": data,
        "rows": rng.randrange(13, 30),
        "collator": rng.choice([None, "all", "own"]),
        "dataloader_num_workers": workers,
        "dataloader_persistent_workers": bool(workers) and rng.random() < 0.5,
        "gradient_accumulation_steps": accumulation,
        "save_steps": rng.choice([1, 2, 3]),
        "logging_steps": rng.choice([2, 3, 5]),
        "engine": rng.choice(engines),
        "evaluates": rng.random() < 0.3,
    }
    if data in ("list", "rows", "plain", "table"):
        length = {"num_train_epochs": 9} if rng.random() < 0.5 else {"max_steps": 9}
    else:  # A dispatcher cannot join the short batches of two workers.
        length = {"max_steps": 9, "rows": 4 * rng.randrange(2, 4) * 2}
    return training | length


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("version", "count", "engines"),
    [
        (None, 2, ["ddp"]),
        in_matrix(None, 8, ["ddp"], id="more"),
        in_matrix(None, 3, ["zero2", "zero3"], id="zero"),
        in_matrix(None, 2, ["fsdp2"], id="fsdp"),
        *(in_matrix(version, 5, ["ddp"]) for version in ("4.36", *VERSIONS)),
    ],
)
def test_stops_and_crashes_change_nothing(site, version, count, engines):
    if version:
        site.use(stack(version))
    rng = random.Random(f"{SEED} {version} {count}")
    trainings = {f"t{n}": draw(rng, not version, engines) for n in range(count)}
    print(trainings)
    launch(site, STOCK, **{f"stock-{name}": each for name, each in trainings.items()})

    stopped = rng.sample(sorted(trainings), 1 + count // 8)
    for name, each in trainings.items():
        each["faults"] = [["crash", step] for step in rng.sample(range(1, 9), rng.choice([1, 2]))]
        each["faults"] += [["stop", rng.randrange(4)]] if name in stopped else []
    command, text = "launch-safe --preload --num_processes 2 --max_restarts 99", ""
    for number in range(len(stopped) + 1):
        result = launch(site, command + " --resume" * bool(number), None, timeout=600, **trainings)
        text += result.text
        if result.code != 75:
            break

    assert result.code == 0 and "verified against" in text
    assert [
        line for line in text.splitlines() if "safe: warning" in line and "timeout" not in line
    ] == []
    for name in trainings:
        unbroken = Training(site.folder, f"stock-{name}")
        Training(site.folder, name).assert_same_as(unbroken, 1e-6 if version else 0)
