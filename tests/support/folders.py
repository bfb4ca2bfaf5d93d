"""Small checkpoints, saved and resumed by the real code in this process, with no framework."""

import os
import zipfile

from launch_safe.checkpoint import dir_lock, layouts, storage_groups
from launch_safe.checkpoint.layouts.base import LoadRequirements
from launch_safe.checkpoint.resume import Resume
from launch_safe.checkpoint.save import Save
from launch_safe.checkpoint.staging import Mode
from launch_safe.distributed.group import Group
from launch_safe.protocol.checkpoint import SaveMetadata

# The smallest files that are complete in their formats.
HEADER = b'{"w":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}}'
WEIGHTS = len(HEADER).to_bytes(8, "little") + HEADER + b"1234"


def fill(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(WEIGHTS)
    for name in ("config.json", "trainer_state.json"):
        (folder / name).write_text("{}")
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        with zipfile.ZipFile(folder / name, "w") as archive:
            archive.writestr("data.pkl", "never unpickled")
    return folder


def begin(out, step, checksums=False, name=None, mode=Mode.ASIDE, ranks=1):
    label = SaveMetadata(layouts.TRAINER.kind, step, ranks, "run", checksums=checksums)
    return Save(
        Group(), storage_groups.locate(Group(), out), name or f"checkpoint-{step}", label, mode
    )


def save(out, *steps, **how):
    for step in steps:
        made = begin(out, step, **how)
        with made.staged() as folder:
            fill(folder)
    dir_lock.release(out)
    return made.target


def resume(out, ranks=1, **needs):
    return Resume(
        Group(),
        storage_groups.locate(Group(), out),
        LoadRequirements(layouts.TRAINER, ranks, "run", **needs),
    )


def cut(path):
    os.truncate(path, path.stat().st_size - 3)
