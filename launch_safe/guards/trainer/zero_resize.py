"""The `resize` guard for ZeRO: a checkpoint of another number of ranks is converted as it loads.

DeepSpeed refuses such a checkpoint. Its `ds_to_universal` converts one, and here each storage
group's writer runs that into a staging folder, which is deleted after the load. From that format,
0.20 gives every parameter group of ZeRO-3 the settings of the first, weight decay included. It also
gives them one tensor for Adam's step, which then advances once for each group.
"""

from __future__ import annotations

import contextlib
import copy
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from launch_safe.checkpoint import files, layouts, manifest, storage_groups
from launch_safe.checkpoint.errors import CheckpointError, collective_errors
from launch_safe.checkpoint.layouts.deepspeed import partitions
from launch_safe.checkpoint.staging import Staging
from launch_safe.checkpoint.storage_groups import Location
from launch_safe.distributed.group import Group
from launch_safe.guards import save_on_each_node, sharding
from launch_safe.guards.patching import Call, requires, shadowed, wraps
from launch_safe.protocol import shm, training, variables
from launch_safe.runtime import context, session
from launch_safe.util import fs
from launch_safe.util.messages import duration, say

_CONVERTER = "deepspeed.checkpoint.ds_to_universal"
_FOLDER, _MARK = "universal", "latest_universal"
_SOUND_ZERO3 = (0, 18)  # Before it, ZeRO-3 failed or loaded wrong values with Trainer's groups.
_PROGRESS_INTERVAL = 10.0


@requires("deepspeed_load_checkpoint(deepspeed_engine,checkpoint_path)")
def convert_on_load(module: Any) -> None:
    @wraps(module, "deepspeed_load_checkpoint")
    def _load(call: Call) -> Any:
        engine, path = call["deepspeed_engine"], Path(call["checkpoint_path"])
        trainer = next((t for t, _ in session.running() if t.model_wrapped is engine), None)
        ranks = trainer.args.world_size if trainer else 0
        if (
            not trainer
            or not sharding.load_requirements(layouts.TRAINER, ranks, trainer.accelerator).zero
        ):
            return call()
        if not (group := context.group_for(ranks, "resume")):
            return call()
        with collective_errors(group, f"cannot convert {path}", Path(trainer.args.output_dir)):
            tag = group.agree(training.NEEDS_CONVERSION, None, lambda _: _tag(path, engine, ranks))
        if not tag:
            return call()
        per_host = save_on_each_node.asked_for(trainer.args)
        location = storage_groups.locate(group, trainer.args.output_dir, per_host, quiet=True)
        with _converted(group, location, path, tag) as folder:
            call["checkpoint_path"] = str(folder)
            with shadowed(engine._config, load_universal_checkpoint=True):
                result = call()
            if engine.zero_optimization_partition_weights():
                _restore_groups(engine.optimizer.optimizer, folder / tag)
        return result


def _tag(path: Path, engine: Any, ranks: int) -> str | None:
    """Return the folder to convert, or None if it loads as it is. Called on rank 0."""
    record, shards = manifest.peek(path), partitions(files.walk(path, True))
    saved = record.ranks if record else shards
    if not shards or saved == ranks or not (path / "latest").is_file():
        return None
    if obstacle := _obstacle(engine):
        raise CheckpointError(
            f"{path} is sharded over {saved} ranks, and this job has {ranks}. It cannot be "
            f"converted: {obstacle}. Resume on {saved} ranks."
        )
    say(f"converting {path} from {saved} ranks to {ranks} with DeepSpeed's ds_to_universal")
    return manifest.checked_name((path / "latest").read_text().strip())


def _obstacle(engine: Any) -> str | None:
    inner = engine.optimizer.optimizer
    if "adam" not in type(inner).__name__.lower() or inner.defaults.get("amsgrad"):
        return f"ds_to_universal keeps only plain Adam's state, and this is {type(inner).__name__}"
    if engine.has_moe_layers or engine.pipeline_parallelism or engine.mp_world_size > 1:
        return "the model itself is split over the ranks"
    if getattr(engine.optimizer, "swap_optimizer", False):
        return "its optimizer state is in NVMe offload files"
    version = sys.modules["deepspeed"].__version__
    is_old = tuple(map(int, re.findall("[0-9]+", version)[:2])) < _SOUND_ZERO3
    if is_old and engine.zero_optimization_partition_weights():
        return f"ZeRO-3 needs DeepSpeed 0.18 for that, and this is {version}"
    return None


@contextlib.contextmanager
def _converted(group: Group, location: Location, path: Path, tag: str) -> Iterator[Path]:
    """Yield the converted checkpoint. A kill leaves a staging, which the next attempt deletes."""
    stage = Staging.new(location.folder)
    try:
        lead_out = " The checkpoint is unchanged."
        with collective_errors(group, f"cannot convert {path}", location.folder, lead_out):
            if location.writes:
                stage.create(_FOLDER, context.run_id())
                _convert(path.absolute() / tag, stage.root / _FOLDER, group.rank == 0)

            def by_node(made: dict[int, str]) -> dict[int, str]:
                names = {group.node_of(rank): name for rank, name in made.items()}
                return {node: names[writer] for node, writer in enumerate(location.writer_of)}

            own = stage.root.name if location.writes else None
            name = group.gather_scatter(training.CONVERT, own, by_node) or ""
            folder = location.folder / manifest.checked_name(name) / _FOLDER
            if not fs.wait_for(folder, (folder / _MARK).is_file, [location.folder, folder]):
                raise OSError(f"{folder} does not show on this node")
        yield folder
        group.barrier("load the converted checkpoint")
    finally:
        stage.discard()


def _convert(source: Path, folder: Path, reports: bool) -> None:
    # It puts the output's path into a regular expression, so that path is a relative one.
    argv = [sys.executable, "-u", "-m", _CONVERTER, f"--input_folder={source}"]
    argv += [f"--output_folder=./{source.name}", "--inject_missing_state"]
    env, began = {**os.environ, variables.NO_GUARD: "all"}, time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(argv, cwd=folder, env=env, stdout=log, stderr=log)
        size = 0
        while child.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_PROGRESS_INTERVAL)
            if (new := os.fstat(log.fileno()).st_size) > size:
                size = new
                shm.own().progress_count += 1
            if reports and child.returncode is None:
                text = os.pread(log.fileno(), size, 0).decode(errors="replace")
                say(f"converting: {progress_of(text)} after {duration(time.monotonic() - began)}")
        if child.returncode:
            log.seek(0)
            last = log.read().strip().rpartition("\n")[2]
            raise OSError(f"ds_to_universal ended with code {child.returncode}: {last}")


def progress_of(output: str) -> str:
    """Sum up the converter's output: its last heading, and the count of the bar below it."""
    _, marker, rest = output.rpartition("*** ")
    counts = re.findall(r"\| ([0-9]+)/([0-9]+) \[", rest)
    heading = rest.partition("\n")[0].strip("0123456789. ") if marker else "starting"
    return heading + (", {} of {}".format(*counts[-1]) if counts else "")


def _restore_groups(optimizer: Any, folder: Path) -> None:
    path = folder / "zero" / "optimizer_state.pt"  # DeepSpeed has just loaded it this way too.
    saved = torch.load(str(path), "cpu", weights_only=False, mmap=True)["param_groups"]
    for group, settings in zip(optimizer.param_groups, saved):
        group.update({key: value for key, value in settings.items() if key != "params"})
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] = copy.deepcopy(state["step"])
