"""The `checkpoint` guard for `Trainer.save_model`.

Upstream, in every version, writes the final weights under their real names, so a job that dies
then leaves a cut file that looks like the result. Scripts call it on one rank, so nobody
is waited for.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import disk, formats, names, recovery, staging, together
from launch_safe.checkpoint.staging import Intent, Staging
from launch_safe.guards import sharding
from launch_safe.guards.checkpoints import saving
from launch_safe.guards.patching import Wrapper, bind, wraps

_inside = threading.local()
_guarded: set[type] = set()


def stage_final_model(module: Any) -> None:
    _guard(module.Trainer)

    @wraps(module.Trainer, "__init__")
    def _init(original: Wrapper, trainer: Any, *args: Any, **kwargs: Any) -> None:
        for subclass in type(trainer).__mro__:
            if inspect.isfunction(vars(subclass).get("_save")):
                _guard(subclass)
        original(trainer, *args, **kwargs)


def _guard(trainer_class: type) -> None:
    if trainer_class in _guarded:
        return
    _guarded.add(trainer_class)

    @wraps(trainer_class, "_save")
    def _save(original: Wrapper, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, trainer, *args, **kwargs)
        by_all = sharding.by_transformers(trainer)
        nested = getattr(_inside, "active", False) or saving.current()
        if nested or by_all or not trainer.args.should_save or "output_dir" not in call.arguments:
            return original(trainer, *args, **kwargs)
        folder = Path(call.arguments["output_dir"] or trainer.args.output_dir)
        _inside.active = True
        try:
            lead_in = f"cannot save the model to {folder}"
            with together.one_error(saving.alone(), lead_in, folder), staged(folder) as draft:
                call.arguments["output_dir"] = str(draft)
                return original(*call.args, **call.kwargs)
        finally:
            _inside.active = False


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a folder to write a model into, whose files then move to `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    if not disk.can_delete(folder):
        yield folder
        return
    stage = Staging(folder / disk.scratch_name(staging.PURPOSE))
    draft = stage.root / "model"
    try:
        recovery.recover(folder)
        recovery.clear_old(folder)
        stage.create(draft.name, saving.run_id())
        if (folder / "README.md").is_file():  # PEFT adds to the model card that it finds.
            shutil.copyfile(folder / "README.md", draft / "README.md")
        yield draft
        _publish(stage, draft, folder)
    except BaseException:
        stage.abandon()
        raise


@contextlib.contextmanager
def noted() -> Iterator[set[str]]:
    """Yields a set that gains the name of each file that the body stages."""
    _inside.written = set()
    try:
        yield _inside.written
    finally:
        vars(_inside).pop("written", None)


def _publish(stage: Staging, draft: Path, folder: Path) -> None:
    files = set(disk.walk(draft))
    disk.flush_all(draft, files)
    formats.check_written(draft, files)
    intent = Intent("", draft.name, ".", staging.MERGE)
    stage.prepare(intent)
    stage.commit(intent)
    if hasattr(_inside, "written"):
        _inside.written.update(files)
    # As `save_pretrained` would have: drop the shards of an earlier save in the same format.
    suffixes = {
        os.path.splitext(name)[1] for name in files if "adapter" not in name and _is_model(name)
    }
    for name in disk.listing(folder):
        stale = names.WEIGHT_SHARD.fullmatch(name) and name not in files
        if stale and os.path.splitext(name)[1] in suffixes:
            (folder / name).unlink(missing_ok=True)


def _is_model(name: str) -> bool:
    return names.is_weights(name) or bool(names.WEIGHT_SHARD.fullmatch(name))
