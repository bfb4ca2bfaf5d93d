"""A staging folder, and how what it holds gets its real name: one writer's side of a commit.

    _launch-safe-staging-<token>/
        checkpoint-8/   what upstream writes, and then the manifest
        …-intent        the prepare record: where that goes and how; written once this copy is whole
        …-go            the commit marker; written once every storage group's copy is whole
        …-old-<token>/  the checkpoint that had the name before

From the commit marker on, every step can be repeated, which `recover` does for a dead job.

An evaluation may poll the folder of a job that is saving, and a job that is silent may be alive.
So `recover`, which readers call too, deletes a save in progress only if its owner is provably gone.
`clear_old`, for writers, also deletes one that nobody has touched for a long time.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from launch_safe.checkpoint import dir_lock, files, layouts, manifest
from launch_safe.checkpoint.layouts.base import Role
from launch_safe.checkpoint.layouts.trainer import STATE_FILE
from launch_safe.protocol import codec
from launch_safe.protocol.checkpoint import Manifest
from launch_safe.util import fs
from launch_safe.util.messages import say, warn
from launch_safe.util.paths import absolute

OLD = 15 * 60.0  # the seconds without a change after which an unfinished save counts as abandoned
_PURPOSE = "staging"
_PREPARED, _COMMITTED, _OLD = (files.OURS + name for name in ("intent", "go", "old"))


class Mode(codec.TextEnum):
    """What to do when the name is taken."""

    MERGE = "merge"  # replace files one by one: the folder may hold other things, and stays put
    SWAP = "swap"  # replace the folder, and keep the script's own files from the old one
    ASIDE = "aside"  # the old one is broken: keep it under another name


@dataclass(frozen=True)
class PrepareRecord:
    id: str
    name: str  # of the staged folder
    target: str  # relative to the folder that holds the staging
    mode: Mode
    # Files that a resume reads, and that the script has put under the real name for this save.
    kept: list[str] = field(default_factory=list)


class Staging:
    def __init__(self, root: Path) -> None:
        self.root = root

    @classmethod
    def new(cls, folder: Path) -> Staging:
        return cls(folder / files.scratch_name(_PURPOSE))

    def create(self, name: str, run: str) -> None:
        (self.root / name).mkdir(parents=True, exist_ok=True)
        dir_lock.acquire(self.root, run)

    def prepare(self, record: PrepareRecord) -> None:
        fs.write(self.root / _PREPARED, codec.dumps(record))
        fs.fsync(self.root)
        fs.fsync(self.root.parent)
        # A job that took this one for dead has deleted files, and upstream may have made the
        # folder again. Its lock file is the first thing to go.
        if not (self.root / dir_lock.FILE).exists():
            (self.root / _PREPARED).unlink()
            raise OSError(f"another process removed {self.root} while it was being written")

    def record(self) -> PrepareRecord | None:
        """Read the prepare record. A transient error is raised: a staging without one goes."""
        try:
            text = fs.read_head(self.root / _PREPARED, manifest.MAX_BYTES)
            record = codec.loads(PrepareRecord, text)
            manifest.checked_name(record.name)
            if record.target != ".":
                manifest.checked_name(record.target)
        except (OSError, ValueError, RecursionError) as error:
            if isinstance(error, OSError) and fs.is_transient(error):
                raise
            return None
        return record

    @property
    def decided(self) -> bool:
        return (self.root / _COMMITTED).exists()

    def commit(self, record: PrepareRecord) -> None:
        begun = self.decided
        if not begun:
            fs.write(self.root / _COMMITTED, "")
        fs.fsync(self.root)
        staged, target = self.root / record.name, self.root.parent / record.target
        if begun and record.id:
            self._finish_moving(staged, target, record)
        elif not begun or staged.exists():
            self._put_in_place(staged, target, record.mode)
        _drop_outdated(target, record)
        (target / files.INCOMPLETE).unlink(missing_ok=True)
        if record.mode is Mode.SWAP:
            # After an exchange, the folder that had the name is where the staged one was.
            old = [self.root / name for name in fs.listing(self.root) if name.startswith(_OLD)]
            for replaced in filter(Path.exists, [*old, staged]):
                _carry_over(replaced, target, record)
        # What the script wrote beside its checkpoint belongs beside the real one.
        shutil.rmtree(staged, ignore_errors=True)
        parent = Path(absolute(target)).parent
        if not all(map(files.is_ours, fs.listing(self.root))):
            files.move_contents(self.root, parent, overwrite=True, skip=staged.__eq__)
        fs.fsync(target if record.target == "." else parent)
        self.discard()

    def _finish_moving(self, staged: Path, target: Path, record: PrepareRecord) -> None:
        """Continue an interrupted commit. Return only once all its files are in place.

        s3fs renames a folder file by file, so any of them may be on either side, the manifest too.
        """
        if saved := _manifest_of(staged, record):
            if _lacking(staged, saved) and target.exists():
                _merge(staged, target)
            else:
                self._put_in_place(staged, target, record.mode)
        elif saved := _manifest_of(target, record):
            left_behind = any((staged / name).exists() for name in _lacking(target, saved))
            if left_behind and not (staged / files.MANIFEST).exists():
                _merge(staged, target)
        lacking = _lacking(target, saved) if saved else [files.MANIFEST]
        if lacking and any(files.walk(staged)):
            raise OSError(f"{target} lacks {lacking[0]}, so {self.root} is kept")

    def can_commit_alone(self, record: PrepareRecord) -> bool:
        """Return whether it is whole without the other copies, and would replace nothing."""
        saved = manifest.peek(self.root / record.name)
        target = self.root.parent / record.target
        return saved is not None and not os.path.lexists(target) and not saved.is_partial

    def _put_in_place(self, staged: Path, target: Path, mode: Mode) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(target):
            free = True
        elif mode is Mode.MERGE or target.is_symlink() or os.path.ismount(target):
            free = False
        elif mode is Mode.SWAP and fs.try_exchange(staged, target):
            return
        else:
            free = self._vacate(target, mode)
        if not (free and _rename_folder(staged, target)):
            _merge(staged, target)

    def _vacate(self, target: Path, mode: Mode) -> bool:
        if mode is Mode.SWAP:
            return fs.try_rename(target, self.root / files.scratch_name("old"))
        aside = self.root.parent / files.broken_name(target.name)
        moved = fs.try_rename(target, aside)
        if moved:
            say(f"the old {target} was not usable, and is kept as {aside.name}")
        return moved

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            (self.root / _PREPARED).unlink()
        dir_lock.release(self.root)
        with contextlib.suppress(OSError):
            (self.root / dir_lock.FILE).unlink()
        shutil.rmtree(self.root, ignore_errors=True)

    def abandon(self) -> None:
        """Give up after an error. One that is prepared may be committed elsewhere, so it stays."""
        with contextlib.suppress(OSError):
            if not self.record():
                self.discard()
        dir_lock.release(self.root)


def written_for_this_save(target: Path, script_start: float) -> list[str]:
    """List the files in `target` that a resume reads, and that are not an earlier save's."""
    found = layouts.with_role(files.walk(target, True), Role.ESSENTIAL)
    marks = [target / files.MANIFEST, target / STATE_FILE]  # Each is written last.
    if not (mark := next(filter(Path.exists, marks), None)):
        return found
    since = max(mark.stat().st_mtime, script_start)
    return [name for name in found if (target / name).lstat().st_mtime > since]


def _manifest_of(folder: Path, record: PrepareRecord) -> Manifest | None:
    """Return the folder's manifest, if it is this save's."""
    saved = manifest.peek(folder) if record.id else None
    return saved if saved and saved.id == record.id else None


def _lacking(folder: Path, saved: Manifest) -> list[str]:
    own = (name for name, entry in saved.files.items() if not entry.elsewhere)
    return [name for name in own if fs.size(folder / name, strict=True) is None]


def _is_outdated(name: str, record: PrepareRecord) -> bool:
    """Return whether a file that only the old folder has would mix an earlier save into this."""
    is_of_save = layouts.has_role(name, Role.ESSENTIAL | Role.INCOMPLETE | Role.RECORD)
    return is_of_save and name not in record.kept


def _carry_over(replaced: Path, target: Path, record: PrepareRecord) -> None:
    def skip(path: Path) -> bool:
        return not path.is_dir() and _is_outdated(path.relative_to(replaced).as_posix(), record)

    files.move_contents(replaced, target, overwrite=False, skip=skip)


def _drop_outdated(target: Path, record: PrepareRecord) -> None:
    """Delete an earlier save's files, which would pass for new after a file-by-file commit."""
    saved = _manifest_of(target, record)
    merged = record.mode is Mode.SWAP and (target / files.INCOMPLETE).exists()
    if not saved or not (merged or saved.is_partial):
        return
    found = list(files.walk(target))
    outdated = set(manifest.among_elsewhere(saved, found))
    if merged:
        outdated.update(n for n in found if n not in saved.files and _is_outdated(n, record))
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
    """Move file by file. The manifest, moved last, marks the commit."""
    target.mkdir(exist_ok=True)
    has_manifest = (staged / files.MANIFEST).exists()
    if has_manifest:
        fs.write(target / files.INCOMPLETE, "")
        fs.fsync(target)
    files.move_contents(staged, target, overwrite=True)
    if has_manifest:
        fs.move_file(staged / files.MANIFEST, target / files.MANIFEST)
        fs.fsync(target)


def leftovers(folder: Path, purpose: str = _PURPOSE) -> list[Path]:
    prefix = f"{files.OURS}{purpose}-"
    found = [folder / name for name in fs.listing(folder) if name.startswith(prefix)]
    return [path for path in found if not path.is_symlink()]


def recover(folder: Path, committed: Collection[str] | None = None) -> None:
    """Finish interrupted commits, and delete what is provably abandoned.

    `committed`: the ids of the saves that some storage group has committed. Without it, a staging
    that is prepared but undecided is left for a caller that has asked the other groups.
    """
    owner_is_gone = dir_lock.has_ended(folder)
    is_ours = owner_is_gone or dir_lock.is_own(folder)
    for root in leftovers(folder):
        with _warning_of_errors(folder):
            if record := fs.retried(Staging(root).record, root):
                _settle(Staging(root), record, committed)
            elif dir_lock.has_ended(root) or (is_ours and _is_unlocked(root)):
                Staging(root).discard()
    # A folder that is only read from may be somebody else's, or on a read-only mount.
    with contextlib.suppress(OSError):
        if is_ours:
            _empty_trash(folder)
        if owner_is_gone and dir_lock.has_ended(folder):
            (folder / dir_lock.FILE).unlink()


def clear_old(folder: Path) -> None:
    """Delete the unfinished saves, and the lock file, that have not changed for `OLD` seconds."""
    with _warning_of_errors(folder):
        old = [root for root in leftovers(folder) if not Staging(root).record() and _is_old(root)]
        if _idle_time([folder / dir_lock.FILE]) > OLD:
            old.append(folder)
        living = dir_lock.alive(old)  # The clocks may differ by more than that.
        for path in old:
            if path == folder and path not in living:
                _empty_trash(folder)
                (folder / dir_lock.FILE).unlink(missing_ok=True)
            elif path not in living:
                Staging(path).discard()


def _settle(stage: Staging, record: PrepareRecord, committed: Collection[str] | None) -> None:
    """Commit or discard a prepared staging, unless its owner is alive and only waiting."""
    folder = stage.root.parent
    finishes = stage.decided or record.id in (committed or ()) or stage.can_commit_alone(record)
    if not finishes and record.id and committed is None:
        return
    # A FUSE mount may hide the heartbeat for as long as it caches a file. NFS asks at each `open`.
    file, watch = stage.root / dir_lock.FILE, 0.0
    may_hide = fs.mount_of(str(folder)).may_hide_files
    if may_hide and file.exists() and not dir_lock.has_ended(stage.root):
        watch = fs.LONGEST_LAG - max(_idle_time([file]), 0)
    if watch > dir_lock.WATCH:
        say(f"{stage.root} is being committed: waiting up to {watch:.0f} s for its job's heartbeat")
    # Another job that has locked the folder does this itself.
    is_ours = dir_lock.is_own(folder) or committed is not None
    owners = [stage.root] if is_ours else [stage.root, folder]
    if dir_lock.alive(owners, watch) or not stage.record():
        return
    if finishes:
        stage.commit(record)
        say(f"finished the interrupted commit of {absolute(folder / record.target)}")
    else:
        stage.discard()


def _is_unlocked(root: Path) -> bool:
    """Return whether its lock file is missing, or empty since its job died before `write`."""
    return not fs.size(root / dir_lock.FILE, strict=True)


def _is_old(root: Path) -> bool:
    """Check its files' times too: they grow while a writer holds the GIL."""
    return _idle_time([root]) > OLD and _idle_time([root, *root.rglob("*")]) > OLD


def _idle_time(paths: list[Path]) -> float:
    """Return the seconds since the last of them changed; 0 if none exists."""
    times = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            fs.refresh(path)
            times.append(path.lstat().st_mtime)
    return time.time() - max(times) if times else 0


def _empty_trash(folder: Path) -> None:
    for path in leftovers(folder, files.TRASH):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


@contextlib.contextmanager
def _warning_of_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        warn(f"cannot clear what an earlier job left in {folder}: {error}")
