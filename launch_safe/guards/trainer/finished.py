"""The `finished` guard in a rank: a training whose model is saved is not trained again.

A restart or a requeue runs the script from its top. Upstream then trains from step 0 wherever no
checkpoint is left, and writes over the result. Here `train()` loads that result and returns.
The lead launcher skips a whole launch by the files that this guard reports at its exit.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import itertools
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import files, layouts, records
from launch_safe.checkpoint.errors import CheckpointError, collective_errors
from launch_safe.distributed.group import Group
from launch_safe.guards import fingerprint, tensors
from launch_safe.guards.patching import Call, requires, wraps
from launch_safe.guards.trainer import ENGINES, FLAG, around_train, rerun
from launch_safe.protocol import codec, config, events, reports, shm, training
from launch_safe.protocol.training import EndedCall, Ending
from launch_safe.runtime import context, digests, own_checkpoints, session
from launch_safe.runtime.generators import Generators
from launch_safe.runtime.session import TrainingSession
from launch_safe.util import fs
from launch_safe.util.atomic import AtomicWrite
from launch_safe.util.messages import say, warn
from launch_safe.util.paths import absolute

_MODEL_FILES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx")
_MOST_FOLDERS, _MOST_FILES = 64, 256
_BLOCKS, _BLOCK = 16, 4096


@dataclass
class _Ended:
    """A training of this process that has ended with no checkpoint of its last step."""

    trainer: weakref.ref[Any]
    call: int
    ending: Ending
    is_loaded: bool = False  # in place of a training


@dataclass(frozen=True)
class _Call:
    is_complete: bool  # A script's own callback may also stop a training that is to go on.
    checkpoint: Path | None  # of its last step


_ended: list[_Ended] = []
_calls: list[_Call] = []  # on rank 0
_folders: dict[str, bool] = {}  # that may hold a result: whether each node has its own


@requires(
    f"{ENGINES} {FLAG} Trainer.train(trial) Trainer._save(output_dir) TrainOutput TrainerState",
    "PreTrainedModel.save_pretrained(save_directory) Trainer._load_from_checkpoint",
)
def keep_results(module: Any) -> None:
    around_train(module, functools.partial(_skip_or_note, module))

    @wraps(module.Trainer, "_save")
    def _save(call: Call) -> Any:
        return _save_result(call, call[0].model, call["output_dir"] or call[0].args.output_dir)

    for owner in filter(None, (module.PreTrainedModel, getattr(module, "PeftModel", None))):
        wraps(owner, "save_pretrained")(lambda call: _save_result(call, call[0], call[1]))


def _weights_digest(model: Any) -> str:
    with contextlib.suppress(Exception):  # A model can be anything.
        parts = (p for p in tensors.parts(model, None, None) if p.is_weight and p.is_trained)
        return digests.digest(codec.dumps(fingerprint.samples(parts)).encode()) or ""
    return ""


def _ending_file(call: int) -> Path | None:
    folder = config.current().record_folder
    return Path(folder, f"ending-{call}.json") if folder else None


def _skip_or_note(module: Any, call: Call, own: TrainingSession) -> Iterator[None]:
    trainer, args = call[0], call[0].args
    is_plain = call["trial"] is None and len(session.running()) == 1
    if not is_plain or not (group := context.group_for(args.world_size, "resume")):
        yield
        return
    was_loaded = any(each.is_loaded and each.trainer() is trainer for each in _ended)
    _ended[:] = [each for each in _ended if each.trainer() not in (None, trainer)]
    if config.is_later_attempt() and (found := _find(group, trainer, own.call)):
        own.call = shm.own().call = found.number
        own.outcome = _load(module, group, trainer, found.ending)
        _ended.append(_Ended(weakref.ref(trainer), own.call, found.ending, is_loaded=True))
    yield
    if was_loaded and not own.outcome and not own.resumed_from:
        group.say_once(
            "warning: this Trainer's earlier training was loaded from its saved model, so this "
            "one began with a new optimizer, unlike an unbroken run's."
        )
    if group.rank == 0:
        _watch(args.output_dir, args.save_on_each_node and group.nodes > 1)
        _calls.append(_Call(True, None) if own.outcome else _note_end(trainer, own))


def _note_end(trainer: Any, own: TrainingSession) -> _Call:
    if path := _ending_file(own.call):
        with contextlib.suppress(OSError):
            path.unlink()
    save, step = own.last_save, trainer.state.global_step
    if own.continuation and own.continuation.is_over:
        return _Call(True, Path(absolute(own.continuation.path)))
    is_complete = (
        step >= trainer.state.max_steps or rerun.progress(trainer) == own_checkpoints.ENDED
    )
    is_kept = save and os.path.isdir(save.target) and not trainer.args.save_only_model
    if save and is_kept and save.about.step == step:
        return _Call(is_complete, Path(absolute(save.target)))
    if is_complete and not _is_split(trainer) and (weights := _weights_digest(trainer.model)):
        with contextlib.suppress(Exception):  # A script may log what cannot be copied.
            facts = rerun.settings_digest(trainer), dataclasses.asdict(trainer.state)
            ending = Ending("", {}, weights, *facts, Generators(True).capture())
            _ended.append(_Ended(weakref.ref(trainer), own.call, ending))
    return _Call(is_complete, None)


def _save_result(call: Call, model: Any, given: Any) -> Any:
    """Run a save, and note it if it comes after a training."""
    result = call()
    if _calls and not session.running() and files.OURS not in (folder := absolute(given)):
        _watch(folder, False)
        for each in _ended:
            is_its_model = getattr(each.trainer(), "model", None) is model
            if is_its_model and each.ending.weights == _weights_digest(model):
                _write_ending(each, folder)
    return result


def _write_ending(ended: _Ended, folder: str) -> None:
    if not (path := _ending_file(ended.call)):
        return
    found = {name: _file_digest(name) for name in _model_files([folder])}
    ending = dataclasses.replace(ended.ending, folder=folder, files=found)
    # The record is a convenience, and a script may log what JSON cannot hold.
    with contextlib.suppress(OSError, TypeError), AtomicWrite(path) as temporary:
        records.write(Path(temporary), ending)
        fs.fsync(Path(temporary))


def _file_digest(path: str) -> str:
    """Digest a few blocks: a later training may save a model of the same size under this name."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        blocks = [os.pread(file.fileno(), _BLOCK, size * n // _BLOCKS) for n in range(_BLOCKS)]
        return digests.digest([size, *blocks]) or ""
    return ""


def _find(group: Group, trainer: Any, counted: int) -> EndedCall | None:
    """Return what an earlier attempt has left of this call, if every rank can load it."""

    def look(_: object) -> EndedCall | None:
        known = own_checkpoints.recall(counted, trainer.args.output_dir, rerun.data_digest(trainer))
        if known.ended is None:
            return None
        ending = records.read(Ending, path) if (path := _ending_file(known.number)) else None
        if ending and ending.files and ending.settings == rerun.settings_digest(trainer):
            return EndedCall(known.number, ending)
        if known.saved != known.ended:
            _say_repeated(
                known.ended,
                "no saved model of it is known that can be loaded in its place"
                + (" under DeepSpeed or FSDP" if _is_split(trainer) else ""),
            )
        return None

    if not (found := group.agree(training.FIND_ENDING, None, look)):
        return None
    lacking = next((p for p, seen in found.ending.files.items() if _file_digest(p) != seen), None)

    def explain(given: dict[int, str]) -> bool:
        for rank in sorted(given)[:1]:
            host = group.host_of(group.node_of(rank))
            step = found.ending.state["global_step"]
            _say_repeated(step, f"{given[rank]} is gone or has changed on {host}")
        return not given

    return found if group.agree(training.HAS_RESULT, lacking, explain) else None


def _is_split(trainer: Any) -> bool:
    return trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled


def _say_repeated(step: object, reason: str) -> None:
    warn(
        f"this training ended at step {step} in an earlier attempt, but {reason}. So it runs "
        "again, from its last checkpoint if it has one."
    )


def _load(module: Any, group: Group, trainer: Any, ending: Ending) -> Any:
    """Put the Trainer into the state in which `train()` left it, and return what that returned."""
    folder = Path(ending.folder)
    with collective_errors(group, f"cannot load {folder}", folder), shm.phase(shm.Phase.LOADING):
        # Upstream would take the checkpoints in the folder for adapters.
        with tempfile.TemporaryDirectory() as links:
            for name in filter(lambda name: (folder / name).is_file(), fs.listing(folder)):
                os.symlink(folder / name, Path(links, name))
            trainer._load_from_checkpoint(links)
        if group.rank == 0 and _weights_digest(trainer.model) != ending.weights:
            raise CheckpointError(
                f"{folder} does not hold the weights with which an earlier attempt ended this "
                "training. Move that model away to train again, or pass --no-guard finished."
            )
        group.barrier("load the earlier result")
    own = {k: v for k, v in vars(trainer.state).items() if k.endswith("process_zero")}
    trainer.state = state = module.TrainerState(**{**ending.state, **own})
    generators = Generators(True)
    # Only rank 0's state is recorded. It is the others' too, unless each has a seed of its own.
    if group.all_equal(digests.digest(generators.capture()) or "") or group.rank == 0:
        generators.restore(ending.random)
    if group.rank == 0:
        say(
            f"this training ended at step {state.global_step} in an earlier attempt, so its "
            f"model is loaded from {folder}"
        )
    logged = (entry for entry in reversed(state.log_history) if "train_loss" in entry)
    metrics = {key: value for key, value in next(logged, {}).items() if key != "step"}
    return module.TrainOutput(state.global_step, metrics.get("train_loss", 0.0), metrics)


def _watch(folder: str, on_each_node: bool) -> None:
    if not _folders:
        atexit.register(_report_result, os.getpid())
    _folders[absolute(folder)] = _folders.get(absolute(folder), False) or on_each_node


def _model_files(folders: Iterable[str]) -> dict[str, int]:
    paths = (Path(folder, name) for folder in folders for name in sorted(fs.listing(Path(folder))))
    models = (p for p in paths if p.suffix in _MODEL_FILES and p.name != "training_args.bin")
    sizes = ((str(path), fs.size(path)) for path in itertools.islice(models, _MOST_FILES))
    return {path: size for path, size in sizes if size}


def _report_result(pid: int) -> None:
    """Report the model files in those folders and just below, whichever call has written them.

    A launch whose trainings all have their last checkpoint runs again: it may have more to train.
    """
    is_resumable = all(each.checkpoint and os.path.isdir(each.checkpoint) for each in _calls)
    if os.getpid() != pid or is_resumable or not all(each.is_complete for each in _calls):
        return
    with contextlib.suppress(OSError):
        below = (
            entry.path
            for folder in filter(os.path.isdir, _folders)
            for entry in list(os.scandir(folder))
            if entry.is_dir() and entry.name[0] not in "._"
            if layouts.TRAINER.step_of(entry.name) is None
        )
        if found := _model_files([*_folders, *itertools.islice(below, _MOST_FOLDERS)]):
            reports.event(events.Result(found, any(_folders.values())))
