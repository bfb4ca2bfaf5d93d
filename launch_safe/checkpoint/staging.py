"""A staging folder, and how what it holds gets its real name. This is one disk's side of a save.

    _launch-safe-staging-<token>/
        checkpoint-8/   what upstream writes, and then the manifest
        …-intent        where that goes and how; written once it is whole on this disk
        …-go            written once it is whole on every disk
        …-old-<token>/  the checkpoint that had the name before

From `go` on, every step can be repeated, which `recovery.py` does for a job that has died.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from launch_safe.checkpoint import dir_lock, files, layouts, manifest
from launch_safe.checkpoint.manifest import Manifest
from launch_safe.util import fs
from launch_safe.util.messages import say
from launch_safe.util.paths import absolute

PURPOSE = "staging"
_INTENT, _GO, _OLD = (files.OURS + name for name in ("intent", "go", "old"))

# What to do when the name is taken.
MERGE = "merge"  # replace files one by one: the folder may hold other things, and stays put
SWAP = "swap"  # replace the folder, and keep the script's own files from the old one
ASIDE = "aside"  # the old one is broken: keep it under another name


@dataclass(frozen=True)
class PrepareRecord:
    id: str
    name: str  # of the staged folder
    target: str  # relative to the folder that holds the staging
    mode: str
    # Files that a resume reads, and that the script has put under the real name for this save.
    kept: Sequence[str] = ()


class Staging:
    def __init__(self, root: Path) -> None:
        self.root = root

    def create(self, name: str, run: str) -> None:
        (self.root / name).mkdir(parents=True, exist_ok=True)
        dir_lock.acquire(self.root, run)

    def prepare(self, intent: PrepareRecord) -> None:
        fs.write(self.root / _INTENT, json.dumps(asdict(intent)))
        fs.fsync(self.root)
        fs.fsync(self.root.parent)
        # A job that took this one for dead has deleted files, and upstream may have made the
        # folder again. Its claim is the first thing to go.
        if not (self.root / dir_lock.FILE).exists():
            (self.root / _INTENT).unlink()
            raise OSError(f"another process removed {self.root} while it was being written")

    def intent(self) -> PrepareRecord | None:
        """An I/O error that may pass is raised, since a staging without an intent is deleted."""
        try:
            intent = PrepareRecord(
                **json.loads(fs.read_head(self.root / _INTENT, manifest.MAX_BYTES))
            )
            manifest.checked_name(intent.name)
            if intent.target != ".":
                manifest.checked_name(intent.target)
        except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
            if isinstance(error, OSError) and fs.is_transient(error):
                raise
            return None
        return intent

    @property
    def decided(self) -> bool:
        return (self.root / _GO).exists()

    def commit(self, intent: PrepareRecord) -> None:
        begun = self.decided
        if not begun:
            fs.write(self.root / _GO, "")
        fs.fsync(self.root)
        staged, target = self.root / intent.name, self.root.parent / intent.target
        if begun and intent.id:
            self._finish_moving(staged, target, intent)
        elif not begun or staged.exists():
            self._put_in_place(staged, target, intent.mode)
        _drop_outdated(target, intent)
        (target / files.INCOMPLETE).unlink(missing_ok=True)
        if intent.mode == SWAP:
            # After an exchange, the folder that had the name is where the staged one was.
            for replaced in filter(Path.exists, [*self._old_folders(), staged]):
                _carry_over(replaced, target, intent)
        # What the script wrote beside its checkpoint belongs beside the real one.
        shutil.rmtree(staged, ignore_errors=True)
        parent = Path(absolute(target)).parent
        if not all(map(files.is_ours, fs.listing(self.root))):
            files.move_contents(self.root, parent, overwrite=True, skip=staged.__eq__)
        fs.fsync(target if intent.target == "." else parent)
        self.discard()

    def _finish_moving(self, staged: Path, target: Path, intent: PrepareRecord) -> None:
        """Go on with an interrupted commit. Return only once all its files are in place.

        s3fs renames a folder file by file, so any of them may be on either side, the manifest too.
        """
        if record := _record(staged, intent):
            if _lacking(staged, record) and target.exists():
                _merge(staged, target)
            else:
                self._put_in_place(staged, target, intent.mode)
        elif record := _record(target, intent):
            left_behind = any((staged / name).exists() for name in _lacking(target, record))
            if left_behind and not (staged / files.MANIFEST).exists():
                _merge(staged, target)
        lacking = _lacking(target, record) if record else [files.MANIFEST]
        if lacking and any(files.walk(staged)):
            raise OSError(f"{target} lacks {lacking[0]}, so {self.root} is kept")

    def _old_folders(self) -> list[Path]:
        return [self.root / name for name in fs.listing(self.root) if name.startswith(_OLD)]

    def can_commit_alone(self, intent: PrepareRecord) -> bool:
        """It is whole without the other disks, and would replace nothing."""
        record = manifest.peek(self.root / intent.name)
        if not record or os.path.lexists(self.root.parent / intent.target):
            return False
        return not record.is_partial

    def _put_in_place(self, staged: Path, target: Path, mode: str) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(target):
            free = True
        elif mode == MERGE or target.is_symlink() or os.path.ismount(target):
            free = False
        elif mode == SWAP and fs.try_exchange(staged, target):
            return
        else:
            free = self._vacate(target, mode)
        if not (free and _rename_folder(staged, target)):
            _merge(staged, target)

    def _vacate(self, target: Path, mode: str) -> bool:
        if mode == SWAP:
            return fs.try_rename(target, self.root / files.scratch_name("old"))
        aside = self.root.parent / f"_broken-{target.name}-{secrets.token_hex(3)}"
        moved = fs.try_rename(target, aside)
        if moved:
            say(f"the old {target} was not usable, and is kept as {aside.name}")
        return moved

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            (self.root / _INTENT).unlink()
        dir_lock.release(self.root)
        with contextlib.suppress(OSError):
            (self.root / dir_lock.FILE).unlink()
        shutil.rmtree(self.root, ignore_errors=True)

    def abandon(self) -> None:
        """After an error. One that is prepared may be committed elsewhere, so `recover` decides."""
        with contextlib.suppress(OSError):
            if not self.intent():
                self.discard()
        dir_lock.release(self.root)


def written_for_this_save(target: Path) -> list[str]:
    """The files in `target` that a resume reads, and that are not an earlier save's."""
    found = [name for name in files.walk(target, True) if layouts.is_essential(name)]
    marks = [target / files.MANIFEST, target / "trainer_state.json"]  # Each is written last.
    if not (mark := next(filter(Path.exists, marks), None)):
        return found
    since = max(mark.stat().st_mtime, psutil.Process().create_time())
    return [name for name in found if (target / name).lstat().st_mtime > since]


def _record(folder: Path, intent: PrepareRecord) -> Manifest | None:
    """The folder's manifest, if it is this save's."""
    record = manifest.peek(folder) if intent.id else None
    return record if record and record.id == intent.id else None


def _lacking(folder: Path, record: Manifest) -> list[str]:
    own = (name for name, entry in record.files.items() if not entry.elsewhere)
    return [name for name in own if fs.size(folder / name, strict=True) is None]


def _is_outdated(name: str, intent: PrepareRecord) -> bool:
    """Whether a file that only the old folder has would mix an earlier save into this one."""
    return name == layouts.JIT_SENTINEL or (layouts.is_essential(name) and name not in intent.kept)


def _carry_over(replaced: Path, target: Path, intent: PrepareRecord) -> None:
    def skip(path: Path) -> bool:
        return not path.is_dir() and _is_outdated(path.relative_to(replaced).as_posix(), intent)

    files.move_contents(replaced, target, overwrite=False, skip=skip)


def _drop_outdated(target: Path, intent: PrepareRecord) -> None:
    """Where files were replaced one by one, an earlier save's others would pass for new."""
    record = _record(target, intent)
    merged = intent.mode == SWAP and (target / files.INCOMPLETE).exists()
    if not record or not (merged or record.is_partial):
        return
    found = list(files.walk(target))
    outdated = set(record.among_elsewhere(found))
    if merged:
        outdated.update(n for n in found if n not in record.files and _is_outdated(n, intent))
    for name in outdated:
        (target / name).unlink()
        fs.fsync((target / name).parent)


def _rename_folder(staged: Path, target: Path) -> bool:
    try:
        return fs.try_rename(staged, target)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):  # Another rank has just made it.
            return False
        raise


def _merge(staged: Path, target: Path) -> None:
    """File by file. The manifest, moved last, marks the commit."""
    target.mkdir(exist_ok=True)
    has_manifest = (staged / files.MANIFEST).exists()
    if has_manifest:
        fs.write(target / files.INCOMPLETE, "")
        fs.fsync(target)
    files.move_contents(staged, target, overwrite=True)
    if has_manifest:
        fs.move_file(staged / files.MANIFEST, target / files.MANIFEST)
        fs.fsync(target)
